"""A rotated, tail-biting trellis code for routed experts. `docs/formats.md` specifies it."""
