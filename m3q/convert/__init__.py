"""Convert a checkpoint for a server, and check one without a server."""
