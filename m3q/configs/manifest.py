"""What an output checkpoint says about how it was made."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePosixPath
from typing import Any

from m3q import __version__
from m3q.configs.budget import ServingBudget
from m3q.configs.plan import LayerWidths, width_shares
from m3q.configs.stored import MAX_JSON_VALUES, StoredFormat
from m3q.errors import InputError

MANIFEST_FORMAT = StoredFormat("m3q-manifest", 2, MAX_JSON_VALUES)
MANIFEST_FILE = "m3q-manifest.json"
PLAN_FILE = "m3q-plan.json"
MEASUREMENT_FILE = "m3q-measurement.json"
WORK_FOLDER = ".m3q-work"
_RESTORE = "Restore it, or choose another folder."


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
    serving: dict[str, Any] | None = None  # the GPUs and the load that it was made for, as `Budget`'s fields
    checksums: dict[str, str] = field(default_factory=dict)  # version 1 has none
    input_checksum: str | None = None

    @property
    def is_rounded(self) -> bool:
        """Whether the values have lost something since the source, whatever format they are in now."""
        return self.conversion is None or bool(self.conversion.get("is_rounded"))

    @property
    def rounded_bits(self) -> float | None:
        """The fewest bits that the experts have had at any step, if they were ever rounded."""
        earlier = [self.source.get("rounded_bits"), (self.conversion or {}).get("from", {}).get("rounded_bits")]
        known = [bits for bits in earlier if isinstance(bits, int | float)]
        return min([*known, self.expert_bits]) if self.is_rounded else None

    @property
    def adapters(self) -> list[str]:
        """The names of all that were merged into the weights, at any step."""
        paths = [*self.source.get("earlier_adapters", []), self.source.get("adapter")]
        return [PurePosixPath(str(path)).name for path in paths if path]

    @property
    def group_size(self) -> int | None:
        """That of the `quantize` run behind it, if there was one."""
        return {**(self.conversion or {}).get("made_with", {}), **self.settings}.get("group_size")

    def width_shares(self) -> dict[int, float]:
        layers = self.layers.values()
        return width_shares(LayerWidths(each.get("gate_up_bits", ()), each.get("down_bits", ())) for each in layers)

    def unreached_experts(self) -> int:
        return sum(layer.get("tokens", []).count(0) for layer in self.layers.values())

    def encode(self) -> bytes:
        return MANIFEST_FORMAT.encode(asdict(self))

    @classmethod
    def of(cls, folder: Path) -> "Manifest | None":
        return cls.load(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).exists() else None

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        try:
            manifest = cls(**MANIFEST_FORMAT.read(path))
        except TypeError as error:
            raise InputError(f"{path} is damaged ({error!a:.200}). {_RESTORE}") from error
        if part := next((name for name, is_sound in manifest._soundness().items() if not is_sound), None):
            raise InputError(f"{path} is damaged, in its {part}. {_RESTORE}")
        ServingBudget.stored(manifest.serving, str(path))
        # --overwrite deletes the files listed here.
        home = os.path.realpath(path.parent)
        for name in map(PurePosixPath, {*manifest.files, *manifest.checksums}):
            if ".." in name.parts or not Path(os.path.realpath(home / name.parent)).is_relative_to(home):
                raise InputError(f"{path} lists a file outside its folder. Do not trust this checkpoint.")
        return manifest

    def _soundness(self) -> dict[str, bool]:
        """A manifest comes with a checkpoint, and its values are printed in commands and in the model card."""
        conversion, data = self.conversion or {}, self.calibration
        return {
            "source": _has(self.source, name=str, total_bytes=int)
            and _are_names([self.source["name"], self.source.get("revision") or ""])
            and _are_names(self.source.get("earlier_adapters", []))
            and not self.source["name"].startswith("-"),
            "settings": _has(self.settings),
            "calibration": data is None
            or (_has(data, samples=int, seq_len=int, sources=list) and _are(data["sources"], str)),
            "sizes": _are([self.expert_bits, self.stored_bits, self.total_bytes], int | float),
            "layers": _has(self.layers)
            and all(
                _has(layer) and all(_are(layer.get(key, []), int) for key in ("gate_up_bits", "down_bits", "tokens"))
                for layer in self.layers.values()
            ),
            "left_out": _has(self.left_out) and _are_names([*self.left_out, *self.left_out.values()]),
            "files": _are_names(self.files),
            "checksums": _has(self.checksums) and _are_names([*self.checksums, *self.checksums.values()]),
            "conversion": _has(conversion) and all(_has(conversion.get(key, {})) for key in ("from", "made_with")),
        }


def _has(value: Any, **kinds: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), kind) for key, kind in kinds.items())


def _are(values: Any, kind: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _are_names(values: Any) -> bool:
    return _are(values, str) and not any("\n" in value or "\0" in value for value in values)


def library_versions(*others: str) -> dict[str, str]:
    versions = {"m3q": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers", "auto-round", *others):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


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
