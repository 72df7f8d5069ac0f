"""From a budget to widths: what a model takes on disk and on each GPU, and the best way to spend that."""
