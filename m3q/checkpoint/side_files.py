"""Everything in a checkpoint's folder that is not its weights: tokenizer, templates, licence, a draft model."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from m3q.checkpoint.reader import CONFIG_FILE, INDEX_FILE, Checkpoint, is_own, require_content
from m3q.configs.manifest import MANIFEST_FILE, WORK_FOLDER
from m3q.configs.stored import HALF_WRITTEN, MAX_NESTING, replacing, too_deep
from m3q.errors import InputError

FOREIGN_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".bin.index.json")
_HOUSEKEEPING = {".git", ".cache", "__pycache__", WORK_FOLDER}
MODELOPT_FILE = "hf_quant_config.json"
_SOURCE_QUANTIZATION = {MODELOPT_FILE, "quantization_config.json", "quantize_config.json"}


@dataclass(frozen=True)
class SideFiles:
    folder: Path
    kept: dict[str, str]  # name to its name in the output
    left_out: dict[str, str]  # name to reason

    @classmethod
    def of(cls, checkpoint: Checkpoint, reserved: Collection[str] = ()) -> "SideFiles":
        """`reserved` names the files that the output has its own version of."""
        folder = checkpoint.folder
        model_files = {
            folder / CONFIG_FILE,
            folder / INDEX_FILE,
            folder / MANIFEST_FILE,
            *(t.shard for t in checkpoint.tensors.values()),
        }
        kept, left_out = {}, {}
        for path in sorted(set(_walk(folder)) - model_files):
            name = path.relative_to(folder).as_posix()
            if "\n" in name:
                left_out[ascii(name)] = "a name with a line break"
            elif reason := _reason_to_leave(path, folder, name, reserved):
                left_out[name] = reason
            elif not os.access(path, os.R_OK):
                raise InputError(f"{path} cannot be read. Restore it, or remove it from the source.")
            else:
                require_content(path)
                kept[name] = name
        return cls(folder, kept, left_out)

    @property
    def total_bytes(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.kept)

    def renaming(self, name: str, new_name: str) -> "SideFiles":
        """For a file that the output has its own version of, and that is still worth having."""
        if name not in self.kept:
            return self
        while new_name in self.kept:
            new_name = f"_{new_name}"
        reason = f"the output has its own, and keeps this one as {new_name}"
        return SideFiles(self.folder, self.kept | {name: new_name}, self.left_out | {name: reason})

    def copy_to(self, destination: Path) -> None:
        destination.mkdir(exist_ok=True)
        for name, new_name in self.kept.items():
            if not (destination / new_name).exists():
                with (self.folder / name).open("rb") as original, replacing(destination / new_name) as copy:
                    shutil.copyfileobj(original, copy)


def _walk(folder: Path, depth: int = 0) -> list[Path]:
    """Files, and in place of its contents each folder that must not be entered."""
    if depth > MAX_NESTING:
        raise too_deep(str(folder))
    found = []
    for path in folder.iterdir():
        if path.name not in _HOUSEKEEPING:
            enter = path.is_dir() and not path.is_symlink() and not _is_output(path)
            found += _walk(path, depth + 1) if enter else [path]
    return found


def _is_output(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists() or (folder / WORK_FOLDER).exists()


def _reason_to_leave(path: Path, folder: Path, name: str, reserved: Collection[str]) -> str | None:
    if path.is_dir():
        return "another m3q output" if _is_output(path) else "a link to a folder"
    if not path.is_file():
        return "a broken link or a special file"
    if not is_own(path, folder):
        return "a link to a file outside the checkpoint"
    if name in reserved:
        return "describes the source, and not this output"
    if name.endswith(HALF_WRITTEN):
        return "a half-written file"
    if name in _SOURCE_QUANTIZATION:
        return "describes the source's number format"
    # Servers load every shard that they find at the top level.
    if "/" not in name and name.endswith((*FOREIGN_WEIGHTS, ".safetensors")):
        return "weights that are not in the source's index"
    return None
