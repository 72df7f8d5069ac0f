from m3q.checkpoint.card import serve_command

__all__ = ["serve_command"]
