"""Answers and traces that outlive a run, so that the reference is paid for once and an interruption loses nothing."""

import json
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from m3q.configs.paths import cache_home
from m3q.configs.stored import StoredFormat, digest
from m3q.errors import InputError
from m3q.eval.questions import Answer, Likelihood, Prompt, Question, Reply

CACHE_FORMAT = StoredFormat("m3q-eval-cache", 1)
_ABOUT, _ANSWERS = "about.json", "answers.jsonl"


def cache_folder(**key: Any) -> Path:
    """The folder for results that depend on these things alone."""
    folder = cache_home() / "eval" / digest(sorted(key.items()))
    try:
        if not (folder / _ABOUT).exists():
            CACHE_FORMAT.write(folder / _ABOUT, {**key, "created": date.today().isoformat()})
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set M3Q_CACHE to another folder.") from error
    CACHE_FORMAT.read(folder / _ABOUT)
    return folder


def first_day(fingerprint: str) -> date:
    """When a model was first evaluated here. Some templates print the date, and tomorrow's prompts must be today's."""
    return date.fromisoformat(CACHE_FORMAT.read(cache_folder(model=fingerprint) / _ABOUT)["created"])


class AnswerCache:
    """A line for each answer, keyed by the whole question: its tokens and every setting."""

    def __init__(self, folder: Path, fresh: bool) -> None:
        self._path, self._known = folder / _ANSWERS, {}
        if self._path.exists() and not fresh:
            with self._path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError):  # a line that an interruption cut short
                        key, self._known[key] = json.loads(line)

    def get(self, question: Question) -> Answer | None:
        found = self._known.get(digest(*vars(question).values()))
        return found and (Reply if isinstance(question, Prompt) else Likelihood)(*found)

    def add(self, question: Question, answer: Answer) -> None:
        key = digest(*vars(question).values())
        self._known[key] = answer
        with self._path.open("ab") as file:  # the newline comes first, to end a line that was cut short
            file.write(b"\n" + json.dumps([key, answer]).encode())
