"""Say what to install when a task of lm-eval's lacks a package or its data."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import requires
from itertools import islice
from typing import Any

from m3q.errors import InputError

_EXTRA = re.compile(r"""([\w.-]+).*; *extra == ["']([\w-]+)["']""")
_NLTK_DATA = re.compile(r"nltk\.download\('([\w.-]+)'\)")
_ROWS_TRIED_WITH_NLTK = 100


@contextmanager
def naming_what_is_missing(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a task is a program, and may raise anything
        if advice := _advice(task, error):
            raise InputError(f"The task {task} needs {advice}") from error
        raise


def require_able_to_score(name: str, task: Any, limit: int | None) -> None:
    """Score a made-up reply, so that what only scoring imports is missed before the long work and not after it."""
    runs_code = getattr(task, "UNSAFE_CODE", False)
    if task.OUTPUT_TYPE != "generate_until" or not task.get_config("process_results") or runs_code:
        return
    # nltk reads its data only when a row calls for it.
    count = min(limit or sys.maxsize, _ROWS_TRIED_WITH_NLTK) if "nltk" in sys.modules else 1
    for row in islice(task.eval_docs, count):
        try:
            with naming_what_is_missing(name):
                task.process_results(row, ["A reply."])
        except Exception as error:  # any other fault may be the made-up reply's
            if isinstance(error, InputError):
                raise


def _advice(task: str, error: BaseException | None) -> str | None:
    """Tasks wrap these errors in their own, so this follows the chain of causes."""
    if error is None or isinstance(error, InputError):
        return None
    if isinstance(error, LookupError) and (data := _NLTK_DATA.search(str(error))):
        return (
            f"nltk's data {data[1]}. Run `python -m nltk.downloader {data[1]}`, or with no network copy that data to "
            "a folder that NLTK_DATA names."
        )
    if isinstance(error, ModuleNotFoundError) and error.name:
        module = error.name.partition(".")[0]
        return f"the package {module}, which is not installed. Run `pip install {_requirement(task, module)}`."
    return _advice(task, error.__cause__ or error.__context__)


def _requirement(task: str, module: str) -> str:
    """The module, or any extra of lm-eval's that has it, since a task mostly needs the rest of that too."""
    declared = filter(None, map(_EXTRA.match, requires("lm_eval") or ()))
    extras = [found[2] for found in declared if f"{found[1].replace('-', '_')}_".startswith(f"{module}_")]
    extras.sort(key=lambda extra: extra.replace("-", "_") not in task)
    return f"'lm-eval[{extras[0]}]'" if extras else module
