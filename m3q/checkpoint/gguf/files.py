"""Which GGUF files make a model: the choice among a folder's or a repository's, and the parts of a split one."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from m3q.checkpoint.gguf.header import FETCH_AGAIN, MAGIC, Header, Tensor
from m3q.errors import InputError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<end>\.gguf)", re.IGNORECASE)
_BYTE_PIECE = re.compile(r".*\.gguf(\.part\d+of\d+|-split-[a-z]+)")
_COMPANION = re.compile(r"mmproj|^(imatrix|mtp-)|imatrix\.gguf$", re.IGNORECASE)
_MOST_LISTED = 30


def is_gguf(path: Path) -> bool:
    """By its name, which survives damage, or by its first bytes: Ollama's files have no extension."""
    if _BYTE_PIECE.fullmatch(path.name):
        raise InputError(f"{path} is a piece of a GGUF file that was cut by bytes. Join the pieces with `cat`.")
    if path.suffix.lower() == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def parts_of(name: str) -> list[str]:
    """The names of all parts, from that of any."""
    if not (part := _PART.fullmatch(name)) or not int(part["count"]):
        return [name]
    return [f"{part['stem']}-{n:05}-of-{part['count']}{part['end']}" for n in range(1, int(part["count"]) + 1)]


def models_among(names: Collection[str]) -> list[str]:
    """Each model's first part. A vision tower, an importance matrix or a draft model is not one."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    own = (name for name in files if not _COMPANION.search(PurePosixPath(name).name))
    return sorted({_PART.sub(r"\g<stem>-00001-of-\g<count>\g<end>", name) for name in own})


def choose(models: Sequence[str], wanted: str | None, place: str, example: str) -> str:
    """The one model that `wanted` names: by a file's path, or by the end of its name, as llama.cpp's `-hf` does."""
    found = list(models)
    if wanted:
        ending = re.compile(rf"(^|[-./]){re.escape(wanted)}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        found = [name for name in models if name == parts_of(wanted)[0]] or list(filter(ending.search, models))
    if len(found) == 1:
        return found[0]
    listed = ", ".join((found or models)[:_MOST_LISTED])
    fault = f"has {len(found) or 'no'} GGUF models{f' named {wanted}' if wanted else ''}"
    raise InputError(f"{place} {fault}. Name one, as {example}: {listed}.")


def joined(headers: Sequence[Header]) -> dict[str, Tensor]:
    """The tensors of all parts, which must belong together."""
    tensors: dict[str, Tensor] = {}
    for number, header in enumerate(headers):
        own, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (own, count) != (number, len(headers)):
            raise InputError(
                f"{header.path} is not the part that its name says: it has split.no {own!r:.20} and split.count "
                f"{count!r:.20}. Give the parts their own names, which end as -00001-of-00003.gguf does."
            )
        if twice := min(tensors.keys() & header.tensors.keys(), default=None):
            raise InputError(f"{header.path} holds {twice}, as an earlier part does. Download all parts again.")
        tensors |= header.tensors
    if headers[0].metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise InputError(f"{headers[0].path} counts other tensors than its parts hold. {FETCH_AGAIN}")
    return tensors
