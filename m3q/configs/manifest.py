"""What an output checkpoint says about how it was made."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, StrictFloat, StrictInt, create_model, with_config

from m3q import __version__
from m3q.configs.budget import ServingBudget
from m3q.configs.plan import AUTO, DEFAULT_FORMAT, FORMAT_KEY, LayerWidths, bit_width_shares
from m3q.configs.stored import MAX_JSON_VALUES, StoredFormat, validated
from m3q.errors import InputError

MANIFEST_FORMAT = StoredFormat("m3q-manifest", 2, MAX_JSON_VALUES)
MANIFEST_FILE = "m3q-manifest.json"
PLAN_FILE = "m3q-plan.json"
MEASUREMENT_FILE = "m3q-measurement.json"
WORK_FOLDER = ".m3q-work"
_RESTORE = "Restore it, or choose another folder."


def _name(text: str) -> str:
    if "\n" in text or "\0" in text:
        raise ValueError("a name has one line")
    return text


def _having(**keys: Any) -> AfterValidator:
    """Check some keys of an object. Each is given as a type and a default, with `...` if it is required."""
    model = create_model("entry", __config__=ConfigDict(strict=True, defer_build=True), **keys)
    return AfterValidator(lambda entry: entry if entry is None else model.model_validate(entry))


# A manifest comes with a checkpoint, and these values are printed in commands and in the model card.
_Name = Annotated[str, AfterValidator(_name)]
_SOURCE = _having(
    name=(_Name, ...), total_bytes=(int, ...), revision=(_Name | None, None), earlier_adapters=(list[_Name], [])
)
_CALIBRATION = _having(samples=(int, ...), seq_len=(int, ...), sources=(list[str], ...))
_LAYER = _having(gate_up_bits=(list[float], []), down_bits=(list[float], []), tokens=(list[int], []))
_CONVERSION = _having(**dict.fromkeys(("from", "made_with"), (dict, {})))


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Manifest:
    """docs/formats.md describes each field."""

    source: Annotated[dict[str, Any], _SOURCE]
    settings: dict[str, Any]
    calibration: Annotated[dict[str, Any] | None, _CALIBRATION]
    versions: dict[str, str]
    expert_bits: StrictFloat
    stored_bits: StrictFloat
    total_bytes: StrictInt
    layers: dict[str, Annotated[dict[str, Any], _LAYER]]
    left_out: dict[_Name, _Name]
    files: list[_Name]
    conversion: Annotated[dict[str, Any] | None, _CONVERSION] = None
    serving: dict[str, Any] | None = None  # the GPUs and the load that it was made for, as `Budget`'s fields
    checksums: dict[_Name, _Name] = field(default_factory=dict)  # version 1 has none
    input_checksum: str | None = None

    @property
    def is_rounded(self) -> bool:
        """Whether the values have lost something since the source, whatever format they are in now."""
        return self.conversion is None or bool(self.conversion.get("is_rounded"))

    @property
    def rounded_bits(self) -> float | None:
        """The fewest bits that the experts have had at any step, if they were ever rounded."""
        earlier = [self.source.get("rounded_bits"), (self.conversion or {}).get("from", {}).get("rounded_bits")]
        earlier.append(
            (self.conversion or {}).get("made_with", {}).get("bits") if not self.checksums else None
        )  # version 1
        known = [bits for bits in earlier if isinstance(bits, int | float)]
        return min([*known, self.expert_bits]) if self.is_rounded else None

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA adapters that were merged into the weights, at any step."""
        paths = [*self.source.get("earlier_adapters", []), self.source.get("adapter")]
        return [PurePosixPath(str(path)).name for path in paths if path]

    @property
    def group_size(self) -> int | None:
        """The group size of the `quantize` run behind this checkpoint, if there was one."""
        return self._all_settings.get("group_size")

    @property
    def expert_format(self) -> str:
        """The `--format` of that run."""
        return self._all_settings.get(FORMAT_KEY, DEFAULT_FORMAT)

    @property
    def may_have_packed_tables(self) -> bool:
        """Whether that run could quantize the head and the embedding: only pins and `--dense-bits auto` do."""
        return bool(self._all_settings.get("plan")) or self._all_settings.get("dense_bits") == AUTO

    @property
    def _all_settings(self) -> dict[str, Any]:
        return {**(self.conversion or {}).get("made_with", {}), **self.settings}

    def bit_width_shares(self) -> dict[float, float]:
        layers = self.layers.values()
        return bit_width_shares(LayerWidths(each.get("gate_up_bits", ()), each.get("down_bits", ())) for each in layers)

    def unreached_experts(self) -> int:
        return sum(layer.get("tokens", []).count(0) for layer in self.layers.values())

    def encode(self) -> bytes:
        return MANIFEST_FORMAT.encode(asdict(self))

    @classmethod
    def of(cls, folder: Path) -> "Manifest | None":
        return cls.load(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).exists() else None

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        content = MANIFEST_FORMAT.read(path)
        validated(cls, content, path, _RESTORE)
        manifest = cls(**content)  # with its entries as they were written, and not as pydantic's models
        if manifest.source["name"].startswith("-"):
            raise InputError(f"{path} is damaged, in its source, whose name looks like a flag. {_RESTORE}")
        ServingBudget.stored(manifest.serving, str(path))
        # --overwrite deletes the files listed here.
        home = os.path.realpath(path.parent)
        for name in map(PurePosixPath, {*manifest.files, *manifest.checksums}):
            if ".." in name.parts or not Path(os.path.realpath(home / name.parent)).is_relative_to(home):
                raise InputError(f"{path} lists a file outside its folder. Do not trust this checkpoint.")
        return manifest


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
