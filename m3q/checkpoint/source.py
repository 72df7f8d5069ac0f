"""Find a checkpoint, given a folder or a hub id."""

import glob
import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from m3q.checkpoint import hub
from m3q.checkpoint.checksums import cached_checksum
from m3q.checkpoint.gguf import files as gguf_files
from m3q.checkpoint.gguf import header as gguf_header
from m3q.checkpoint.gguf.config import Metadata, config_of
from m3q.checkpoint.gguf.tensors import as_checkpoint
from m3q.checkpoint.gguf.tokenizer import tokenizer_files
from m3q.checkpoint.header import StoredTensor, parse_header, read_header
from m3q.checkpoint.reader import CONFIG_FILE, INDEX_FILE, SINGLE_SHARD, Checkpoint, read_config, shard_names
from m3q.checkpoint.side_files import FOREIGN_WEIGHTS, MODELOPT_FILE, settings_in
from m3q.checkpoint.writer import require_disk
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, Manifest
from m3q.configs.stored import MAX_JSON_BYTES, digest, read_json
from m3q.configs.units import user_path
from m3q.errors import InputError, OtherRuntimeError
from m3q.formats.base import TensorSpec
from m3q.formats.table import EXL3, GGUF

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DRAFT_FOLDER = "dspark"
_DESCRIPTIONS = [CONFIG_FILE, MODELOPT_FILE, MANIFEST_FILE, MEASUREMENT_FILE, f"{DRAFT_FOLDER}/{CONFIG_FILE}"]
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?(:(?P<gguf>.+))?")
_FOREIGN = [f"*{end}" for end in FOREIGN_WEIGHTS]
_MENDABLE = (".jinja", "chat_template.json", "generation_config.json", "tokenizer_config.json")
_USUAL_HEADER_BYTES = 1 << 17
_CONNECTIONS, _READERS = 8, 4


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute path
    folder: Path
    revision: str | None = None  # the commit, for a hub id
    adapter: Path | None = None  # a LoRA, which is merged into the weights as they are read

    @classmethod
    def locate(
        cls, text: str, pinned_revision: str | None = None, *, only_descriptions: bool = False, any_format: bool = False
    ) -> "Source":
        """Resolve a folder or hub id. GGUF and EXL3 are refused unless `any_format`.

        For a hub id it fetches all but the weights, enough to refuse a model or its data.
        """
        if (path := user_path(text)).exists():
            source = _on_disk(path, any_format)
        elif hub_id := _HUB_ID.fullmatch(text):
            source = _on_hub(hub_id, pinned_revision, only_descriptions, any_format)
        else:
            raise InputError(f"{text}: no such folder, and it is not a hub id such as MiniMaxAI/MiniMax-M3.")
        if not any_format and source.other_format:
            raise _other_runtime(text, source.other_format)
        return source

    @classmethod
    def cached(cls, repo: str, revision: str | None) -> "Source | None":
        """Find a model in the hub's cache, with no network."""
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(repo, CONFIG_FILE, revision=revision) if _HUB_ID.fullmatch(repo) else None
        return cls(repo, Path(config).parent, Path(config).parent.name) if isinstance(config, str) else None

    @property
    def repo(self) -> str:
        return self.name

    @property
    def root(self) -> Path:
        """Where the files' names start from: for a hub id, its snapshot in the cache."""
        return self.folder

    @property
    def other_format(self) -> str | None:
        """The name of its format, if that is for another server than vLLM."""
        with suppress(InputError):  # whatever reads the config next says what is wrong with it
            match read_json(self.folder / CONFIG_FILE):
                case {"quantization_config": {"quant_method": method}} if method == EXL3:
                    return EXL3.upper()
        return None

    def config(self) -> dict[str, Any]:
        return read_config(self.folder)

    def with_adapter(self, folder: Path | None) -> "Source":
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            if folder and not (folder / name).is_file():
                raise InputError(
                    f"{folder} has no {name}. Give --lora the folder that PEFT's save_pretrained wrote; "
                    "m3q does not load pickled weights (.bin)."
                )
        return replace(self, adapter=folder and folder.resolve())

    def on_this_machine(self) -> "Source":
        """Locate again a source that another machine located."""
        return Source.locate(self.name, self.revision).with_adapter(self.adapter)

    def fingerprint(self) -> str:
        """Tells models apart quickly, from a sample of their bytes. `checksum` sees every byte."""
        own = self.revision or self.described().fingerprint()
        if not self.adapter:
            return own
        return digest(own, *(_file_digest(self.adapter / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)))

    def files(self) -> dict[str, Path]:
        """List by name the files that decide what the model computes. For a hub id, the revision stands for them."""
        names = [] if self.revision else [*shard_names(self.folder), *settings_in(self.folder)]
        paths = {name: self.folder / name for name in names}
        if self.adapter:
            names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *settings_in(self.adapter)]
            paths |= {f"the adapter's {name}": self.adapter / name for name in names}
        return paths

    def checksum(self) -> str:
        """Changes with any byte of `files`. The first call for a large checkpoint reads all of it."""
        return digest(self.revision, self.file_checksums())

    def file_checksums(self) -> dict[str, str | None]:
        files = self.files()
        with ThreadPoolExecutor(_READERS) as pool:
            return dict(zip(files, pool.map(cached_checksum, files.values()), strict=True))

    def model_checksum(self, by_file: Mapping[str, str | None]) -> str:
        """Combine `file_checksums`, less those that may be mended without making it another model."""
        return digest(self.revision, {name: each for name, each in by_file.items() if not name.endswith(_MENDABLE)})

    def describe(self) -> dict[str, Any]:
        """Return the `source` entry of a manifest."""
        merged = (
            {"adapter": str(self.adapter), "base_fingerprint": self.with_adapter(None).fingerprint()}
            if self.adapter
            else {}
        )
        return {"name": self.name, "revision": self.revision, **merged}

    def is_complete(self) -> bool:
        """Whether every shard is on this machine."""
        return not self._absent_shards()

    def missing_bytes(self) -> int:
        """Count the bytes that `download` has yet to fetch."""
        headers = self._remote_headers(self._absent_shards()).values()
        return sum(tensor.spec.nbytes for header in headers for tensor in header.values())

    def described(self) -> Checkpoint:
        """Open the checkpoint, fetching only the headers of shards on the hub. Their tensors cannot be read."""
        if not (remote := self._remote_headers(self._absent_shards())):
            return Checkpoint.open(self.folder)
        return Checkpoint.open(self.folder, lambda shard: remote[shard] if shard in remote else read_header(shard))

    def specs(self) -> dict[str, TensorSpec]:
        return self.described().specs

    def download(self, leaving: Collection[Path] = ()) -> None:
        """Complete the hub cache's copy, at the revision that `locate` found."""
        if self.revision:
            if not leaving:
                require_disk([(self.folder, self.missing_bytes())])
            left = [glob.escape(self.remote_file(shard).name) for shard in leaving]
            hub.snapshot(self.name, self.revision, [*_FOREIGN, *left])

    def downloaded(self) -> Checkpoint:
        self.download()
        return Checkpoint.open(self.folder)

    def remote_file(self, path: Path) -> hub.RemoteFile:
        return hub.RemoteFile(self.repo, str(self.revision), path.relative_to(self.root).as_posix())

    def _absent_shards(self) -> list[Path]:
        if not self.revision:
            return []
        return [self.folder / name for name in shard_names(self.folder) if not (self.folder / name).exists()]

    def _remote_headers(self, shards: list[Path]) -> dict[Path, dict[str, StoredTensor]]:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return dict(zip(shards, pool.map(_remote_header, map(self.remote_file, shards), shards), strict=True))


@dataclass(frozen=True)
class GgufSource(Source):
    """Its `folder` is the model's first file. Other models lie beside that, so no file there counts as its own."""

    snapshot: Path | None = field(default=None, kw_only=True)  # for a hub id, whose `name` ends with the file's

    @property
    def repo(self) -> str:
        return self.name.partition(":")[0]

    @property
    def root(self) -> Path:
        return self.snapshot or self.folder.parent

    @property
    def other_format(self) -> str:
        return GGUF.upper()

    def config(self) -> dict[str, Any]:
        return self.described().config

    def tokenizer_files(self) -> dict[str, bytes]:
        return tokenizer_files(self.folder, self._headers[0].metadata)

    def fingerprint(self) -> str:
        return digest(self.revision, self.name) if self.revision else self.described().fingerprint()

    def files(self) -> dict[str, Path]:
        return {} if self.revision else {f"part {number}": path for number, path in enumerate(self._parts, 1)}

    def checksum(self) -> str:
        return digest(self.fingerprint()) if self.revision else super().checksum()

    def missing_bytes(self) -> int:
        absent = (header for header in self._headers if not header.path.exists())
        return sum(tensor.stored.spec.nbytes for header in absent for tensor in header.tensors.values())

    def described(self) -> Checkpoint:
        return self._checkpoint

    def download(self, leaving: Collection[Path] = ()) -> None:
        """Its parts are all that it has, so with any left out there is nothing to fetch."""
        if not leaving and (wanted := self._absent_shards()):
            require_disk([(self.folder, self.missing_bytes())])
            hub.snapshot(self.repo, self.revision, [], [glob.escape(self.remote_file(path).name) for path in wanted])

    def downloaded(self) -> Checkpoint:
        self.download()
        return self.described()

    def _absent_shards(self) -> list[Path]:
        return [path for path in self._parts if self.revision and not path.exists()]

    @property
    def _parts(self) -> list[Path]:
        return [self.folder.with_name(name) for name in gguf_files.parts_of(self.folder.name)]

    @cached_property
    def _headers(self) -> list[gguf_header.Header]:
        absent = set(self._absent_shards())
        heads = (self.remote_file(p).head if p in absent else partial(gguf_header.local_head, p) for p in self._parts)
        return gguf_header.read_headers(zip(self._parts, heads, strict=True))

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        tensors = gguf_files.joined(self._headers)
        return as_checkpoint(self.folder, config_of(Metadata(self.folder, self._headers[0].metadata, tensors)), tensors)


def _on_disk(path: Path, any_format: bool) -> Source:
    if path.is_dir():
        names = [] if _has_safetensors(path) else [*path.glob("*.gguf"), *path.glob("[!.]*/*.gguf")]
        if not (models := gguf_files.models_among([name.relative_to(path).as_posix() for name in names])):
            return Source(str(path.resolve()), path.resolve())
        if not any_format:
            raise _other_runtime(str(path), GGUF.upper())
        path /= gguf_files.choose(models, None, str(path), f"{path}/FILE")
    elif not path.is_file() or not gguf_files.is_gguf(path):
        raise InputError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    first = path.parent.resolve() / gguf_files.parts_of(path.name)[0]  # in the hub's cache, only the link has the name
    return GgufSource(str(first), first)


def _on_hub(hub_id: re.Match[str], pinned_revision: str | None, only_descriptions: bool, any_format: bool) -> Source:
    repo, named = hub_id["repo"], hub_id["gguf"]
    wanted = _DESCRIPTIONS if only_descriptions or named else None
    folder = hub.snapshot(repo, pinned_revision or hub_id["revision"], [*_FOREIGN, "*.safetensors"], wanted)
    is_known = not named and ((folder / CONFIG_FILE).exists() if only_descriptions else _has_safetensors(folder))
    names = [] if is_known else hub.file_names(repo, folder)
    models = gguf_files.models_among(names)
    if not named and (not models or SINGLE_SHARD in names):
        return Source(repo, folder, revision=folder.name)
    if not any_format:
        raise _other_runtime(hub_id[0], GGUF.upper())
    first = gguf_files.choose(models, named, repo, f"{repo}:FILE")
    return GgufSource(f"{repo}:{first}", folder / first, folder.name, snapshot=folder)


def _has_safetensors(folder: Path) -> bool:
    return (folder / INDEX_FILE).exists() or (folder / SINGLE_SHARD).exists()


def _other_runtime(name: str, format: str) -> OtherRuntimeError:
    return OtherRuntimeError(
        f"{name} is in the {format} format, which m3q reads only for `inspect`, `eval` and `chat`. "
        "Give the model that it was made from."
    )


def source_named_by(manifest: Manifest, locate: Callable[[str], Source] = Source.locate) -> Source:
    """The checkpoint that an output was made from, if it is still what it was."""
    name, revision = manifest.source.get("name"), manifest.source.get("revision")
    try:
        original = locate(f"{name}@{revision}" if revision else str(name))
        original = as_read_for(manifest, original)
        checksum = manifest.source.get("checksum")  # version 1 has none
        found = original.model_checksum(original.file_checksums()) if checksum else original.fingerprint()
        if found != (checksum or manifest.source.get("fingerprint")):
            raise InputError("It or its adapter has changed since." if original.adapter else "It has changed since.")
    except InputError as error:
        raise InputError(f"The original that the manifest names, {name}, cannot be used. {error}") from error
    return original


def as_read_for(manifest: Manifest | None, source: Source) -> Source:
    """Attach the adapter that the manifest names, if `source` is the model that it was merged into."""
    if not manifest or not (name := manifest.source.get("adapter")):
        return source
    if source.fingerprint() != manifest.source.get("base_fingerprint"):
        return source
    if not Path(str(name), ADAPTER_WEIGHTS).is_file():
        raise InputError(f"The adapter that was merged into it, {name}, is gone. Put it back, or name a merged model.")
    return source.with_adapter(Path(str(name)))


@cache
def _remote_header(file: hub.RemoteFile, shard: Path) -> dict[str, StoredTensor]:
    start, size = file.head(_USUAL_HEADER_BYTES)
    end = 8 + int.from_bytes(start[:8], "little")
    if end > min(size, MAX_JSON_BYTES):
        raise InputError(f"{file.name} of {file.repo} is cut short, or is not a safetensors file.")
    return parse_header((start if end <= len(start) else file.head(end)[0])[8:end], shard, size)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
