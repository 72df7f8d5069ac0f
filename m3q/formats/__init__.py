"""Number formats: encode, decode, size. Pure functions."""
