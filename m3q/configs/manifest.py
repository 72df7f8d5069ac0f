"""What an output checkpoint says about how it was made."""

import platform
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePosixPath
from typing import Any

from m3q import __version__
from m3q.configs.stored import StoredFormat
from m3q.errors import InputError

MANIFEST_FORMAT = StoredFormat("m3q-manifest", 1)
MANIFEST_FILE = "m3q-manifest.json"
PLAN_FILE = "m3q-plan.json"
MEASUREMENT_FILE = "m3q-measurement.json"
WORK_FOLDER = ".m3q-work"


@dataclass(frozen=True)
class Manifest:
    """docs/formats.md describes each field."""

    source: dict[str, Any]
    settings: dict[str, Any]
    calibration: dict[str, Any] | None
    versions: dict[str, str]
    expert_bits: float
    stored_bits: float
    total_bytes: int
    layers: dict[str, dict[str, Any]]
    left_out: dict[str, str]
    files: list[str]
    conversion: dict[str, Any] | None = None

    @property
    def is_rounded(self) -> bool:
        """Whether the values have lost something since the source, whatever format they are in now."""
        return self.conversion is None or bool(self.conversion.get("is_rounded"))

    def width_shares(self) -> dict[int, float]:
        """The share of routed-expert weights at each width."""
        sizes: Counter[int] = Counter()
        for layer in self.layers.values():
            sizes.update(2 * layer.get("gate_up_bits", []) + layer.get("down_bits", []))
        return {bits: sizes[bits] / sizes.total() for bits in sorted(sizes)}

    def unreached_experts(self) -> int:
        return sum(layer.get("tokens", []).count(0) for layer in self.layers.values())

    def save(self, path: Path) -> None:
        MANIFEST_FORMAT.write(path, asdict(self))

    @classmethod
    def of(cls, folder: Path) -> "Manifest | None":
        return cls.load(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).exists() else None

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        try:
            manifest = cls(**MANIFEST_FORMAT.read(path))
            names = [PurePosixPath(name) for name in manifest.files]
        except TypeError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it, or choose another folder.") from error
        # --overwrite deletes the files listed here.
        if any(name.is_absolute() or ".." in name.parts for name in names):
            raise InputError(f"{path} lists a file outside its folder. Do not trust this checkpoint.")
        return manifest


def library_versions(*others: str) -> dict[str, str]:
    versions = {"m3q": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers", "auto-round", *others):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
