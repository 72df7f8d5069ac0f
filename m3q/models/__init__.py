"""Model families, and running a model one layer at a time."""
