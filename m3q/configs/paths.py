"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown ~user)
