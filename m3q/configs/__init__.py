"""Typed settings and stored files. Nothing here imports torch."""
