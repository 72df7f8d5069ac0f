"""Keep answers and traces between runs, under the checksum of the model's files. What is damaged is made again."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

from m3q.configs.stored import StoredFormat, digest, read_json, replacing
from m3q.configs.units import cache_home
from m3q.errors import InputError
from m3q.eval.conversation import Answer, Likelihood, Prompt, Question, Reply
from m3q.eval.models import EvalModel

# Version 1 had no checksums, and was keyed by the model's fingerprint, which only samples its files.
CACHE_FORMAT = StoredFormat("m3q-eval-cache", 2)
_ABOUT, _ANSWERS, _QUESTIONS = "about.json", "answers.jsonl", "questions.txt"


def cache_folder(model: EvalModel, key: Mapping[str, Any], v1_key: Mapping[str, Any] | None) -> Path:
    """The folder for results that depend on the model and `key` alone.

    `v1_key` is what version 1 kept the same results under, or None if its results are not to be trusted.
    """
    folder, may_adopt = _folder(checksum=model.checksum, **key), owns_v1_results(model)
    if v1_key is not None and may_adopt and not folder.exists():
        earlier = _folder(model=model.fingerprint, **v1_key)
        if _read_about(earlier):
            with suppress(OSError):  # another run has just adopted it
                earlier.rename(folder)
    about = _read_about(folder)
    if about and "checksum" not in about:
        _write_answers(folder, {line[0]: line[1] for line in _lines(folder)})
    if "checksum" not in about:
        _write_about(folder, {"checksum": model.checksum, **key, "created": date.today().isoformat()})
    return folder


def owns_v1_results(model: EvalModel) -> bool:
    """Version 1's results go to the first files that are seen with their fingerprint, and not to later edits."""
    if "checksum" not in (about := _first_sight(model)):
        _write_about(_folder(model=model.fingerprint), about := about | {"checksum": model.checksum})
    return bool(about["checksum"] == model.checksum)


def first_day(model: EvalModel) -> date:
    """Return the day of a model's first evaluation here.

    Some templates print the date, and tomorrow's prompts must be today's.
    """
    return date.fromisoformat(_first_sight(model)["created"])


def _first_sight(model: EvalModel) -> dict[str, Any]:
    if not (about := _read_about(folder := _folder(model=model.fingerprint))):
        _write_about(folder, about := {"model": model.fingerprint, "created": date.today().isoformat()})
    return about


def cache_root() -> Path:
    with _writing_to(root := cache_home() / "eval"):
        root.mkdir(parents=True, exist_ok=True)
    return root


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set M3Q_CACHE to another folder.") from error


def _folder(**key: Any) -> Path:
    return cache_root() / digest(sorted(key.items()))


def _read_about(folder: Path) -> dict[str, Any]:
    """Read a cache folder's description: empty if it is absent or damaged. A newer version is refused."""
    try:
        content = read_json(folder / _ABOUT)
    except InputError:
        return {}
    if content.get("format") != CACHE_FORMAT.name or not isinstance(version := content.get("version"), int):
        return {}
    about = CACHE_FORMAT.content_of(content, folder / _ABOUT)
    check = about.pop("check", None)
    with suppress(ValueError):
        date.fromisoformat(str(about.get("created")))
        if check == digest(about) or (version == 1 and check is None):
            return about
    return {}


def _write_about(folder: Path, about: dict[str, Any]) -> None:
    with _writing_to(folder):
        CACHE_FORMAT.write(folder / _ABOUT, about | {"check": digest(about)})


class AnswerCache:
    """A line for each answer, with its checksum, keyed by the whole question: its tokens and every setting."""

    def __init__(self, folder: Path, fresh: bool) -> None:
        self._folder = folder
        self._known = {} if fresh else _read_answers(folder)

    def get(self, question: Question) -> Answer | None:
        found = self._known.get(_key(question))
        return found and (Reply if isinstance(question, Prompt) else Likelihood)(*found)

    def add(self, question: Question, answer: Answer) -> None:
        self._known[key := _key(question)] = answer
        with (self._folder / _ANSWERS).open("ab") as file:
            file.write(_line(key, answer))

    def forget(self, questions: Iterable[Question]) -> None:
        keys = set(map(_key, questions))
        self._known = {key: answer for key, answer in _read_answers(self._folder).items() if key not in keys}
        _write_answers(self._folder, self._known)

    def keep_only_for(self, questions: Iterable[Question]) -> None:
        """Drop every answer, unless the run that left them had exactly these questions."""
        path, wanted = self._folder / _QUESTIONS, digest(sorted(map(_key, questions))).encode()
        if not path.is_file() or path.read_bytes() != wanted:
            self.clear()
            with replacing(path) as file:
                file.write(wanted)

    def clear(self) -> None:
        self._known = {}
        (self._folder / _ANSWERS).unlink(missing_ok=True)


def _key(question: Question) -> str:
    return digest(*vars(question).values())


def _line(key: str, answer: Any) -> bytes:
    # The newline comes first, to end a line that a kill cut short.
    return b"\n" + json.dumps([key, answer, digest(key, answer)]).encode()


def _lines(folder: Path) -> Iterator[list[Any]]:
    """Read the lines that have the form of a key and an answer."""
    with suppress(FileNotFoundError), (folder / _ANSWERS).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                match found := json.loads(line):
                    case [str(), [_, bool()], *_]:
                        yield found


def _read_answers(folder: Path) -> dict[str, Any]:
    return {key: answer for key, answer, *check in _lines(folder) if check == [digest(key, answer)]}


def _write_answers(folder: Path, answers: Mapping[str, Any]) -> None:
    if answers or (folder / _ANSWERS).exists():
        with replacing(folder / _ANSWERS) as file:
            file.writelines(_line(key, answer) for key, answer in answers.items())
