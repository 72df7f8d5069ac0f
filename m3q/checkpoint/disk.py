"""Disk space: check that there is enough, and store a file once where two folders need it."""

import fcntl
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from m3q.configs.stored import replacing, sync_folder
from m3q.configs.units import size_text
from m3q.errors import InputError

_FICLONE = 0x40049409  # Linux: share the blocks of another file until either changes


def require_disk(wanted: Sequence[tuple[Path, int]]) -> None:
    """Each folder is to take that many more bytes. Folders on one disk add up."""
    by_disk: Counter[int] = Counter()
    for folder, size in wanted:
        by_disk[folder.stat().st_dev] += size
    for folder, _ in wanted:
        needed, free = by_disk[folder.stat().st_dev], shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"This run needs {size_text(needed)} more on the disk of {folder}, and {size_text(free)} is free. "
                "Free some space outside the output folder, or use another disk (-o, or HF_HOME for downloads)."
            )


def clone(original: Path, twin: Path) -> bool:
    """Make a copy that shares the original's blocks until either changes. False if the file system cannot."""
    try:
        with original.open("rb") as source, replacing(twin) as copy:
            fcntl.ioctl(copy.fileno(), _FICLONE, source.fileno())
    except OSError:
        return False
    return True


def hard_link(original: Path, twin: Path) -> bool:
    """False if the file system cannot."""
    try:
        twin.parent.mkdir(parents=True, exist_ok=True)
        twin.unlink(missing_ok=True)
        os.link(original.resolve(), twin)  # the hub's cache holds symbolic links
    except OSError:
        return False
    sync_folder(twin.parent)
    return True
