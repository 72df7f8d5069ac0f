"""A rotated, tail-biting trellis code for routed experts. `docs/trellis.md` specifies it."""
