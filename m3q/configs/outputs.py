"""Find the checkpoint that a command means when it is given none."""

from pathlib import Path

from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.errors import InputError


def latest_output(*, prefer_unconverted: bool = False) -> Path:
    """The newest finished m3q output in the current folder, or else that folder itself if it is a checkpoint."""

    def rank(manifest: Path) -> tuple[bool, int]:
        return prefer_unconverted and Manifest.load(manifest).conversion is None, manifest.stat().st_mtime_ns

    finished = [path for path in Path().glob(f"*/{MANIFEST_FILE}") if path.with_name("config.json").exists()]
    if finished:
        return max(finished, key=rank).parent
    if Path("config.json").exists():
        return Path()
    raise InputError("No checkpoint was given, and this folder holds no finished m3q output. Name a folder or hub id.")
