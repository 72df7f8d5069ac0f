"""One file for each model family, which `models/table.py` lists."""
