"""lm-eval's tasks by name, set up as its own command line sets them up."""

import difflib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import lm_eval.tasks
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks._yaml_loader import load_yaml

from m3q.configs.evaluation import KL, NEEDLE, Evaluation
from m3q.configs.units import user_path
from m3q.errors import InputError
from m3q.eval.tasks.data import rows_from
from m3q.eval.tasks.packages import naming_what_is_missing, require_able_to_score


def load_tasks(names: Sequence[str], evaluation: Evaluation) -> dict[str, dict[str, Any]]:
    """For each name, lm-eval's dictionary of the tasks and groups that it stands for."""
    specs = {name: _spec(name) for name in names}
    manager, loaded = _manager(list(specs.values())), {}
    with _rereading_local_files(), rows_from(evaluation.data, is_zero_shot=evaluation.num_fewshot == 0):
        for name in names:
            random.seed(DEFAULT_RANDOM_SEED)
            np.random.seed(DEFAULT_OTHER_SEED)
            try:
                with naming_what_is_missing(name):
                    loaded[name] = manager.load([specs[name][0]])
            except InputError:
                raise
            except Exception as error:  # a task is a program, and may raise anything
                advice = "Check the fields of the rows in --data." if evaluation.data else "See its README in lm-eval."
                raise InputError(
                    f"The task {name} does not load ({type(error).__name__}: {error}). {advice}"
                ) from error
    for name, task in (pair for each in loaded.values() for pair in each["tasks"].items()):
        if getattr(task, "UNSAFE_CODE", False) and not evaluation.allow_unsafe_code:
            raise InputError(f"The task {name} runs code that the model writes. --allow-unsafe-code permits that.")
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"The task {name} has images or sound, and m3q evaluates text only.")
        require_able_to_score(name, task, evaluation.limit)
        own = task.get_config("num_fewshot")
        task.set_config(
            "num_fewshot", own or 0 if own == 0 or evaluation.num_fewshot is None else evaluation.num_fewshot
        )
    return loaded


@contextmanager
def _rereading_local_files() -> Iterator[None]:
    """Bypass the cache of `datasets`, which knows a local file by its path and time, and can miss an edit."""
    original = datasets.load_dataset

    def load(path: str, *rest: Any, **options: Any) -> Any:
        is_local = path in ("json", "csv", "parquet", "text", "arrow") or Path(path).exists()
        if is_local and "://" not in str(options.get("data_files")):
            options["download_mode"] = "force_redownload"
        return original(path, *rest, **options)

    with patch.object(datasets, "load_dataset", load):
        yield


def _spec(name: str) -> tuple[str, Path | None]:
    """What lm-eval is given for a name. It finds a group of the user's only by its name, in a folder."""
    if not name.endswith((".yaml", ".yml")):
        return name, None
    try:
        content = load_yaml(path := user_path(name), resolve_func=False)
    except Exception as error:  # the file's or the parser's
        raise InputError(f"The task file {name} cannot be read ({error}). Check the path and its syntax.") from error
    return (content["group"], path.parent) if "group" in content else (str(path), None)


def _manager(specs: Sequence[tuple[str, Path | None]]) -> Any:
    """Reading all of lm-eval's task files takes many seconds, and a task is mostly in a folder named like it."""
    names = [name for name, _ in specs if not name.endswith((".yaml", ".yml"))]
    folders = [path for path in Path(lm_eval.tasks.__file__).parent.iterdir() if path.is_dir()]
    likely = [path for path in folders if any(name.startswith(path.name) for name in names)]
    manager = lm_eval.tasks.TaskManager(include_defaults=False, include_path=likely)
    if {*names} <= {*manager.all_subtasks}:
        return manager
    manager = lm_eval.tasks.TaskManager(include_path=[folder for _, folder in specs if folder])
    if unknown := next((name for name in names if name not in manager.all_tasks), None):
        close = difflib.get_close_matches(unknown.lower(), [KL, NEEDLE, *manager.all_tasks], n=3)
        advice = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists lm-eval's."
        raise InputError(f"There is no task named {unknown}. {advice}")
    return manager
