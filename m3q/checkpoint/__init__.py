"""Lazy reading and atomic writing of checkpoints."""
