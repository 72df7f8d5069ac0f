"""Find a checkpoint, given a folder or a hub id."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from m3q.checkpoint.reader import CONFIG_FILE, INDEX_FILE, SINGLE_SHARD, Checkpoint
from m3q.checkpoint.side_files import FOREIGN_WEIGHTS
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, Manifest
from m3q.configs.paths import user_path
from m3q.configs.stored import read_json
from m3q.errors import InputError
from m3q.formats.spec import DTYPES, TensorSpec

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute path
    folder: Path
    revision: str | None = None  # the commit, for a hub id

    @classmethod
    def locate(cls, text: str, pinned_revision: str | None = None, *, only_descriptions: bool = False) -> "Source":
        """For a hub id this fetches all but the weights, which is enough to refuse a model or its data."""
        path = user_path(text)
        if path.is_dir():
            return cls(str(path.resolve()), path.resolve())
        if path.exists():
            raise InputError(f"{path} is a file. Give the folder that holds config.json and the weights.")
        hub_id = _HUB_ID.fullmatch(text)
        if not hub_id:
            raise InputError(f"{text}: no such folder, and it is not a hub id such as MiniMaxAI/MiniMax-M3.")
        wanted = [CONFIG_FILE, MANIFEST_FILE, MEASUREMENT_FILE] if only_descriptions else None
        revision = pinned_revision or hub_id["revision"]
        folder = _snapshot(hub_id["repo"], revision, (*FOREIGN_WEIGHTS, ".safetensors"), wanted)
        return cls(hub_id["repo"], folder, revision=folder.name)

    @classmethod
    def cached(cls, repo: str, revision: str | None) -> "Source | None":
        """What the hub's cache holds of a model, with no network."""
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(repo, CONFIG_FILE, revision=revision) if _HUB_ID.fullmatch(repo) else None
        return cls(repo, Path(config).parent, Path(config).parent.name) if isinstance(config, str) else None

    def fingerprint(self) -> str:
        return self.revision or Checkpoint.open(self.folder).fingerprint()

    def missing_bytes(self) -> int:
        """What `download` has yet to fetch, by the index's own total."""
        if not self.revision or not (self.folder / INDEX_FILE).exists():
            return 0
        match read_json(self.folder / INDEX_FILE):
            case {"metadata": {"total_size": int(total)}}:
                return max(total - sum(shard.stat().st_size for shard in self.folder.glob("*.safetensors")), 0)
        return 0

    def is_complete(self) -> bool:
        """False for a hub id whose shards are not all in the cache."""
        if not self.revision:
            return True
        index = self.folder / INDEX_FILE
        shard_of = read_json(index).get("weight_map") if index.exists() else {"": SINGLE_SHARD}
        return not isinstance(shard_of, dict) or all(
            (self.folder / str(name)).exists() for name in {*shard_of.values()}
        )

    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor's type and shape. From the hub this fetches only the shards' headers."""
        if self.is_complete():
            return Checkpoint.open(self.folder).specs
        from huggingface_hub import get_safetensors_metadata

        try:
            shards = get_safetensors_metadata(self.name, revision=self.revision).files_metadata.values()
        except Exception as error:  # the hub's, the network's and the parser's own
            raise InputError(
                f"The hub did not supply the headers of {self.name} ({type(error).__name__}). Check the network."
            ) from error
        found = {name: TensorSpec(t.dtype, tuple(t.shape)) for shard in shards for name, t in shard.tensors.items()}
        if odd := next((name for name, spec in found.items() if spec.dtype not in DTYPES), None):
            raise InputError(f"{odd} in {self.name} has the type {found[odd].dtype}, which m3q does not read.")
        return found

    def download(self) -> None:
        """Complete the hub cache's copy, at the revision that `locate` found."""
        if self.revision:
            _snapshot(self.name, self.revision, FOREIGN_WEIGHTS)


def source_named_by(manifest: Manifest, locate: Callable[[str], Source] = Source.locate) -> Source:
    """The checkpoint that an output was made from, if it is still what it was."""
    name, revision = manifest.source.get("name"), manifest.source.get("revision")
    try:
        original = locate(f"{name}@{revision}" if revision else str(name))
        if original.fingerprint() != manifest.source.get("fingerprint"):
            raise InputError("It has changed since.")
    except InputError as error:
        raise InputError(f"The original that the manifest names, {name}, cannot be used. {error}") from error
    return original


def _snapshot(repo: str, revision: str | None, skipped: tuple[str, ...], wanted: list[str] | None = None) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    try:
        patterns = [f"*{end}" for end in skipped]
        # Some releases list a commit's files over the network even when offline.
        offline = constants.HF_HUB_OFFLINE
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=wanted, ignore_patterns=patterns, local_files_only=offline
            )
        )
    except errors.GatedRepoError as error:
        raise InputError(f"{repo} is gated. Accept its terms on the hub, then set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Check what follows the @.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repo} is not a folder here, and the hub did not supply it ({type(error).__name__}). "
            "Check the name and the network; a private model needs HF_TOKEN."
        ) from error
