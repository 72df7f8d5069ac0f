"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown ~user)


def cache_home() -> Path:
    """For results that can be made again, and that later runs may reuse."""
    return user_path(os.environ.get("M3Q_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "m3q"))
