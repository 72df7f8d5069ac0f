"""The checks of `m3q verify`, one kind to a file."""
