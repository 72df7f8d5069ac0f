"""What fits, and what it will take to make, from a config alone."""
