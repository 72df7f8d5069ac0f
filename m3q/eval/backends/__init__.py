"""The ways to have a model answer questions."""
