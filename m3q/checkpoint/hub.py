"""The model hub: whole files into its cache, or ranges of a shard. It honours the hub library's own variables."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from m3q.errors import InputError, RunError

_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 300.0
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_SESSIONS = threading.local()


def snapshot(repo: str, revision: str | None, skipped: Sequence[str], wanted: list[str] | None = None) -> Path:
    """The folder in the cache, with every file that matches `wanted` and not `skipped`."""
    from huggingface_hub import constants, errors, snapshot_download

    try:
        # Some releases list a commit's files over the network even when offline.
        options: dict[str, Any] = {"allow_patterns": wanted, "local_files_only": constants.HF_HUB_OFFLINE}
        return Path(snapshot_download(repo, revision=revision, ignore_patterns=list(skipped), **options))
    except errors.GatedRepoError as error:
        raise _gated(repo) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Check what follows the @.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        if constants.HF_HUB_OFFLINE:
            raise _offline(repo) from error
        raise InputError(
            f"{repo} is not a folder here, and the hub did not supply it ({type(error).__name__}). "
            "Check the name and the network; a private model needs HF_TOKEN."
        ) from error


def file_names(repo: str, folder: Path) -> list[str]:
    """Of every file at the commit of this snapshot. With no hub to ask, of those in the cache."""
    from huggingface_hub import HfApi

    try:
        return HfApi().list_repo_files(repo, revision=folder.name)
    except Exception:  # offline mode and each HTTP client raise types of their own
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    revision: str  # a commit, so that the file cannot change between two ranges
    name: str

    def head(self, count: int) -> tuple[bytes, int]:
        """Up to so many of the first bytes, and the size of the file. It gives up soon, as the work has not begun."""
        chunks, sizes = zip(*self._read(0, count, 4, threading.Event()), strict=True)
        return b"".join(chunks), sizes[0]

    def copy(self, start: int, end: int, target: BinaryIO, stopped: threading.Event) -> None:
        """Download a range of bytes into a file, retrying for about nine minutes if the network fails."""
        target.writelines(chunk for chunk, _ in self._read(start, end, 12, stopped))

    def _read(self, start: int, end: int, attempts: int, stopped: threading.Event) -> Iterator[tuple[bytes, int]]:
        """Chunks, each with the file's size. After a cut it goes on, and only failures in a row are counted."""
        import requests

        failures = 0
        while start < end:
            wait, fault = _FIRST_WAIT * 2**failures, "the reply ended early"
            try:
                with self._request(start, end) as reply:
                    if reply.status_code in _PASSING_STATUSES:
                        fault = f"HTTP {reply.status_code}"
                        with suppress(ValueError):
                            wait = max(wait, float(reply.headers.get("Retry-After", 0)))
                    else:
                        end = min(end, size := self._size_in(reply, start))
                        for chunk in reply.iter_content(_CHUNK_BYTES):
                            yield chunk[: end - start], size
                            start, failures = start + len(chunk), 0
                            if start >= end or stopped.is_set():
                                break
            except requests.RequestException as error:
                fault = type(error).__name__  # its text has the signed address
            failures += 1
            if start < end and (failures >= attempts or stopped.wait(min(wait, _LONGEST_WAIT))):
                raise RunError(f"The hub stopped supplying {self.name} of {self.repo} ({fault}). Check the network.")

    def _request(self, start: int, end: int) -> Any:
        import requests
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if constants.HF_HUB_OFFLINE:
            raise _offline(self.repo)
        if not hasattr(_SESSIONS, "own"):
            _SESSIONS.own = requests.Session()  # it keeps the token from the hosts that the hub redirects to
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        url = hf_hub_url(self.repo, self.name, revision=self.revision)
        return _SESSIONS.own.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)

    def _size_in(self, reply: Any, start: int) -> int:
        if reply.headers.get("X-Error-Code") == "GatedRepo":
            raise _gated(self.repo)
        if reply.status_code not in (200, 206):
            raise InputError(
                f"The hub did not supply {self.name} of {self.repo} (HTTP {reply.status_code}). "
                "m3q reads no pickled weights, and a private model needs HF_TOKEN."
            )
        given, _, size = reply.headers.get("Content-Range", "").partition("/")
        if not given.startswith(f"bytes {start}-") or not size.isdecimal():
            raise InputError(f"The hub's address does not serve parts of {self.name}. Download {self.repo} whole.")
        return int(size)


def _gated(repo: str) -> InputError:
    return InputError(f"{repo} is gated. Accept its terms on the hub, then set HF_TOKEN.")


def _offline(repo: str) -> InputError:
    return InputError(
        f"{repo} is not a folder here, nor whole in the hub's cache, and HF_HUB_OFFLINE is set. Unset it."
    )
