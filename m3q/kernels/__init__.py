"""Multiplying by packed weights. Nothing here knows of vLLM."""
