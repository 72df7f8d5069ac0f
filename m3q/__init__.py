"""Fit MiniMax mixture-of-experts checkpoints to the GPUs you own."""

__version__ = "0.2.0"
