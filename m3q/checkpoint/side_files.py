"""The files beside the weights that belong to a model: tokenizer, templates, configs, licence, code, a draft model.

An output is made to be uploaded, so a file is copied only if its name is known. All others are listed as left out.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from m3q.checkpoint.checksums import cached_checksum, checksum_of
from m3q.checkpoint.reader import CONFIG_FILE, INDEX_FILE, is_own, require_content, shard_names
from m3q.configs.card import CARD_FILE, SOURCE_CARD_FILE
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, WORK_FOLDER
from m3q.configs.stored import HALF_WRITTEN, MAX_NESTING, read_json, require_small, too_deep
from m3q.errors import InputError

FOREIGN_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".bin.index.json")
MODELOPT_FILE = "hf_quant_config.json"
_SOURCE_QUANTIZATION = {MODELOPT_FILE, "quantization_config.json", "quantize_config.json"}
_HOUSEKEEPING = {".git", ".cache", "__pycache__", WORK_FOLDER}
_TEMPLATE_FOLDER = "additional_chat_templates"
_SETTINGS = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json|chat_template\.jinja|(vocab|merges)\.txt"
    r"|(tokenizer|generation|(video_)?(pre)?processor)_config\.json|(tokenizer|spiece|tiktoken)\.model"
    rf"|{_TEMPLATE_FOLDER}/[^/]+\.jinja"
)
_PAPERS = re.compile(
    r"(?!.*(key|token|secret))(model[-_])?(licen[cs]e|notice|copying|use_policy)s?"
    r"([-_][\w.-]*?|(?-i:\.[A-Z][\w.-]*?))?(\.(txt|md|rst|pdf|html))?"
    r"|_*readme(\.source)?\.md|\.gitattributes|configuration\.json",
    re.IGNORECASE,
)
_CODE = re.compile(r"(configuration|modell?ing|tokenization)(_\w+)?\.py|(image_|video_)?process(ing|or)\.py")
_PROCESSOR = r"(image_|video_)?process(ing|or)_{maker}\w*\.py".format  # users' own scripts have such names too
_DRAFT_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.MULTILINE)
_DRAFT = re.compile(r"draft|dspark|dflash|eagle|medusa|mtp|speculat", re.IGNORECASE)
_MOST_LISTED = 20  # of a folder that has more files, only its own name is listed


def is_setting(name: str) -> bool:
    """Whether a server or transformers reads the file to run the model."""
    return name in (CONFIG_FILE, INDEX_FILE, *_SOURCE_QUANTIZATION) or bool(_SETTINGS.fullmatch(name))


def settings_in(folder: Path) -> list[str]:
    paths = sorted([*folder.iterdir(), *(folder / _TEMPLATE_FOLDER).glob("*")])
    return [name for path in paths if is_setting(name := path.relative_to(folder).as_posix()) and path.is_file()]


@dataclass(frozen=True)
class SideFiles:
    """The folder is listed at the first use, and again by `current`."""

    folder: Path
    reserved: Collection[str] = ()  # files that describe the folder's checkpoint, and not the output
    overrides: Mapping[str, bytes | None] = field(default_factory=dict)  # None drops the file

    def current(self) -> "SideFiles":
        return replace(self)

    @property
    def kept(self) -> dict[str, str]:
        """The files to copy, each to its name in the output. The output has its own card."""
        names = {name: name for name, reason in self._reasons.items() if not reason}
        if CARD_FILE in names:
            names[CARD_FILE] = SOURCE_CARD_FILE
            while names[CARD_FILE] in names:
                names[CARD_FILE] = f"_{names[CARD_FILE]}"
        return names

    @property
    def left_out(self) -> dict[str, str]:
        """Name to reason."""
        renamed = {old: new for old, new in self.kept.items() if old != new}
        reasons = {name: reason for name, reason in self._reasons.items() if reason}
        return reasons | {old: f"the output has its own, and keeps this one as {new}" for old, new in renamed.items()}

    @property
    def total_bytes(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.kept)

    def contents(self) -> dict[str, Path | bytes]:
        """Map each file's name in the output to its content."""
        copied = {new: self.folder / old for old, new in self.kept.items()}
        return {**copied, **{name: content for name, content in self.overrides.items() if content is not None}}

    def checksums(self) -> dict[str, str | None]:
        contents = sorted(self.contents().items())
        return {name: cached_checksum(it) if isinstance(it, Path) else checksum_of(it) for name, it in contents}

    @cached_property
    def _reasons(self) -> dict[str, str | None]:
        """For each file, why it is left out, or None."""
        own = {CONFIG_FILE, INDEX_FILE, MANIFEST_FILE, *shard_names(self.folder)}
        belongs, reasons = _belonging_in(self.folder), dict[str, str | None]()
        for top in sorted(path for path in self.folder.iterdir() if path.name not in _HOUSEKEEPING):
            in_draft = _belonging_in(top, is_draft=True) if _is_draft(top) else None
            is_wanted = in_draft or top.name == _TEMPLATE_FOLDER
            paths = list(islice(_walk(top), None if is_wanted else _MOST_LISTED + 1))
            if not is_wanted and len(paths) > _MOST_LISTED:
                reasons[_printable(top.name)] = "a folder that does not belong to the model"
                continue
            for path in paths:
                if (name := path.relative_to(self.folder).as_posix()) not in own:
                    is_known = in_draft(path.relative_to(top).as_posix()) if in_draft else belongs(name)
                    reasons[_printable(name)] = self._reason_to_leave(path, name, is_known)
        return reasons

    def _reason_to_leave(self, path: Path, name: str, is_known: bool) -> str | None:
        if "\n" in name:
            return "a name with a line break"
        if path.is_dir():
            return "another m3q output" if _is_output(path) else "a link to a folder"
        if not path.is_file():
            return "a broken link or a special file"
        if not is_own(path, self.folder):
            return "a link to a file outside the checkpoint"
        if name in self.overrides:
            return "replaced, so that the output tokenizes as this run did"
        if name in self.reserved:
            return "describes the source, and not this output"
        if name in _SOURCE_QUANTIZATION:
            return "describes the source's number format"
        if not is_known:
            is_weights = name.endswith((*FOREIGN_WEIGHTS, ".safetensors"))
            other = "a half-written file" if name.endswith(HALF_WRITTEN) else "not a file of the model"
            return "weights that are not in the source's index" if is_weights else other
        if not os.access(path, os.R_OK):
            raise InputError(f"{path} cannot be read. Restore it, or remove it from the source.")
        require_content(path)
        return None


def _belonging_in(folder: Path, *, is_draft: bool = False) -> Callable[[str], bool]:
    """Return a predicate for the file names that belong to the model in this folder."""
    code, shards = _model_code(folder), []
    with suppress(InputError):
        shards = shard_names(folder)

    def belongs(name: str) -> bool:
        is_part = (
            name in shards or bool(_DRAFT_SHARD.fullmatch(name)) if is_draft else name in (PLAN_FILE, MEASUREMENT_FILE)
        )
        return is_setting(name) or name in code or ("/" not in name and (is_part or bool(_PAPERS.fullmatch(name))))

    return belongs


def _model_code(folder: Path) -> set[str]:
    """The modules that have transformers' names or that a config names, and those that they import."""
    maker = re.escape(str(_config_in(folder).get("model_type")).partition("_")[0])
    names = [path.name for path in folder.glob("*.py")]
    waiting = [name for name in names if _CODE.fullmatch(name) or re.fullmatch(_PROCESSOR(maker=maker), name)]
    for name in (name for name in settings_in(folder) if name.endswith("config.json")):
        with suppress(InputError):
            named = json.dumps(read_json(folder / name).get("auto_map"))
            waiting += [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', named)]
    found = set()
    while waiting:
        if (name := waiting.pop()) not in found and (folder / name).is_file() and is_own(folder / name, folder):
            found.add(name)
            text = require_small(folder / name).read_text(encoding="utf-8", errors="replace")
            waiting += [f"{module or member}.py" for module, member in _RELATIVE_IMPORT.findall(text)]
    return found


def _is_draft(path: Path) -> bool:
    """Whether the folder holds a draft model for speculative decoding, and not a trainer's checkpoint."""
    if not _can_enter(path) or not any(path.glob("*.safetensors")) or any(path.glob("adapter_*")):
        return False
    config = _config_in(path)
    return bool(_DRAFT.search(f"{path.name} {config.get('architectures')} {config.get('model_type')}"))


def _config_in(folder: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_json(folder / CONFIG_FILE)
    return {}


def _walk(path: Path, depth: int = 0) -> Iterator[Path]:
    """Files, and in place of its contents each folder that must not be entered."""
    if depth > MAX_NESTING:
        raise too_deep(str(path))
    if not _can_enter(path):
        yield path
        return
    for member in sorted(path.iterdir()):
        if member.name not in _HOUSEKEEPING:
            yield from _walk(member, depth + 1)


def _can_enter(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK) and not _is_output(path)


def _is_output(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (MANIFEST_FILE, WORK_FOLDER))  # noqa: PTH110 (never raises)


def _printable(name: str) -> str:
    return ascii(name) if "\n" in name else name
