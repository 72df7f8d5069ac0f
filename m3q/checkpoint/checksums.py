"""Checksums of files: XXH3-128, as `xxhsum -H2` prints it. It is faster than any disk."""

import hashlib
from pathlib import Path

import xxhash


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
