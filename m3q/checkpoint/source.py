"""Find a checkpoint, given a folder or a hub id."""

import re
from dataclasses import dataclass
from pathlib import Path

from m3q.checkpoint.side_files import FOREIGN_WEIGHTS
from m3q.errors import InputError

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute path
    folder: Path
    revision: str | None = None  # the commit, for a hub id

    @classmethod
    def locate(cls, text: str) -> "Source":
        """For a hub id this fetches the JSON files only, which is enough to refuse a model."""
        path = Path(text).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()), path.resolve())
        if path.exists():
            raise InputError(f"{path} is a file. Give the folder that holds config.json and the weights.")
        hub_id = _HUB_ID.fullmatch(text)
        if not hub_id:
            raise InputError(f"{text}: no such folder, and it is not a hub id such as MiniMaxAI/MiniMax-M3.")
        folder = _snapshot(hub_id["repo"], hub_id["revision"], allow=["config.json", "*.index.json"])
        return cls(hub_id["repo"], folder, revision=folder.name)

    def download(self) -> None:
        """Complete the hub cache's copy, at the revision that `locate` found."""
        if self.revision:
            _snapshot(self.name, self.revision, ignore=[f"*{suffix}" for suffix in FOREIGN_WEIGHTS])


def _snapshot(repo: str, revision: str | None, allow: list[str] | None = None, ignore: list[str] | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=allow, ignore_patterns=ignore))
    except errors.GatedRepoError as error:
        raise InputError(f"{repo} is gated. Accept its terms on the hub, then set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Check what follows the @.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repo} is not a folder here, and the hub did not supply it ({type(error).__name__}). "
            "Check the name and the network; a private model needs HF_TOKEN."
        ) from error
