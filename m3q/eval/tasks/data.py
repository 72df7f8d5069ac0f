"""Where lm-eval's tasks get their rows: local files, or the hub once it has shown that it is there."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import pyarrow

from m3q.configs.evaluation import KL
from m3q.configs.stored import read_json
from m3q.data import hub
from m3q.data.files import DELIMITED_SUFFIXES, RECORD_SUFFIXES, data_files, read_records, saved_state, suffix_of
from m3q.data.messages import field_name, nested
from m3q.errors import InputError

_SPLITS = {"train": "train", "test": "test", "dev": "dev", "validation": "validation", "valid": "validation"}
_SHARD_NUMBER = re.compile(r"-\d{4,}(-of-\d+)?(-[0-9a-f]{16})?$")
_BUILDERS = ("json", "csv", "parquet", "text", "arrow")
# A task would print a gap in one of these as "None", and score the row all the same.
_ESSENTIAL = ("question", "problem", "prompt", "answer")
# Columns that say which config a row belongs to, and configs that are the whole dataset.
_CONFIG_COLUMNS = ("subject", "config", "config_name", "subset")
_WHOLE = ("", "all", "default", "main")


@contextmanager
def rows_from(folder: Path | None, *, is_zero_shot: bool = False) -> Iterator[None]:
    """Tasks call `load_dataset` from their own code too, so for the while it is that function that is replaced."""
    if folder and not folder.is_dir():
        raise InputError(f"--data is {folder}, which is not a folder. Give the one that holds gsm8k-test.jsonl, say.")
    load = partial(_load, datasets.load_dataset, _LocalData(folder, is_zero_shot) if folder else None, cache(_refusal))
    with patch.object(datasets, "load_dataset", load):
        yield


def _refusal(name: str) -> str:
    return hub.refusals({name})[name]


def _load(
    original: Callable[..., Any],
    local: "_LocalData | None",
    refusal: Callable[[str], str],
    path: str,
    name: str | None = None,
    *rest: Any,
    **options: Any,
) -> Any:
    if path not in _BUILDERS and (saved_state(Path(path)) or Path(path, "dataset_dict.json").is_file()):
        local = local or _LocalData(Path(path))  # `load_dataset` does not read what `save_to_disk` wrote
    if path in _BUILDERS or (not local and Path(path).exists()):
        return original(path, name, *rest, **options)
    if local:
        splits = local.splits(path, name or "")
        return splits[options["split"]] if options.get("split") else splits
    reason = refusal(path)
    try:  # offline, a copy from an earlier download still loads
        with patch.object(datasets.config, "HF_HUB_OFFLINE", bool(reason)):
            return original(path, name, *rest, **options)
    except Exception as error:  # the hub's, the network's and the parser's own
        raise InputError(
            f"The dataset {path} cannot be loaded: {reason or type(error).__name__}. Put its splits in a folder, as "
            f"{Path(path).name}-test.jsonl and {Path(path).name}-train.jsonl or as `save_to_disk` writes them, and "
            f"give that as --data DIR. Or use --tasks {KL}, which needs no dataset."
        ) from error


class _Splits(datasets.DatasetDict):
    """A dataset's splits, loaded lazily: one that cannot be had is refused only if a task asks for it."""

    advice: Callable[[str], str]

    def __missing__(self, split: str) -> Any:
        raise InputError(self.advice(split))


class _LocalData:
    """The folder of --data, for all the tasks of a run."""

    def __init__(self, folder: Path, is_zero_shot: bool = False) -> None:
        self._folder, self._is_zero_shot = folder, is_zero_shot
        self._table = cache(_table)  # MMLU's 57 tasks may share one file
        self._given_whole: dict[Path, str] = {}  # to which config

    def splits(self, path: str, config: str) -> Any:
        """Match files to splits.

        A file serves if its path names a split and nothing foreign to the dataset, and the most specific files win.
        """
        own = {*_words(path), *_words(config), "data"}
        found: dict[str, dict[frozenset[str], list[Path]]] = defaultdict(lambda: defaultdict(list))
        for file in data_files(self._folder):
            words = self._describe(file, own)
            splits = words & _SPLITS.keys()
            if suffix_of(file) in RECORD_SUFFIXES and len(splits) == 1 and words - splits <= own | {"all"}:
                found[_SPLITS[splits.pop()]][frozenset(words)].append(file)

        loaded, faults = _Splits(), {}
        for split, by_words in found.items():
            ranks = {words: (_words(config) <= words, len(words)) for words in by_words}
            best = max(ranks.values())
            files = tuple(file for words in by_words if ranks[words] == best for file in by_words[words])
            try:
                table = self._table(files)
                loaded[split] = table if best[0] or config in _WHOLE else self._rows_of(config, table, files[0], split)
            except LookupError as fault:
                faults[split] = f"{fault} Add them as {Path(path).name}-{config}-{split}.jsonl."
        if self._is_zero_shot and (scored := loaded.get("test") or loaded.get("validation")):
            for split in ("train", "dev"):  # lm-eval opens the split of the examples even to take none
                loaded.setdefault(split, scored)
        loaded.advice = lambda split: faults.get(
            split, f"{self._folder} has no {split} split of {path}. Add it as {Path(path).name}-{split}.jsonl."
        )
        return loaded

    def _describe(self, file: Path, own: set[str]) -> set[str]:
        """The words that say which rows a file has: its path's, and those that `save_to_disk` recorded beside it."""
        stem = file.relative_to(self._folder).as_posix().lower().removesuffix(".gz").removesuffix(suffix_of(file))
        words = _words(_SHARD_NUMBER.sub("", stem))
        if file.suffix != ".arrow" or not (state := saved_state(file.parent)):
            return words
        named = (_words(text) & _SPLITS.keys() for text in (stem, file.resolve().parent.name, str(state.get("_split"))))
        split = next(filter(None, named), {"test"})
        info = read_json(path) if (path := file.parent / "dataset_info.json").is_file() else {}
        if (dataset := _words(str(info.get("dataset_name") or ""))) and dataset <= own:
            config = _words(str(info.get("config_name") or "")) - {"default"}
            return dataset | config | split  # whatever the folder is called
        return words | split

    def _rows_of(self, config: str, table: Any, file: Path, split: str) -> Any:
        """The config's rows, of a file that is not named for it and so may hold several."""
        wanted = _words(config) - {"and"}
        named = [name for name in table.column_names if field_name(name) in _CONFIG_COLUMNS]
        for name in named + [name for name in table.column_names if field_name(name) not in _ESSENTIAL]:
            cells = table.data.column(name).to_pylist()
            labels = {cell for cell in cells if isinstance(cell, str) and len(cell) < 100}
            if matching := {label for label in labels if _words(label) - {"and"} == wanted}:
                return table.select([index for index, cell in enumerate(cells) if cell in matching])
        if named:
            raise LookupError(f"{file} has no rows whose {named[0]} is {config}.")
        # Examples for the prompt may be shared, and rows that are scored may not.
        if split in ("test", "validation") and (other := self._given_whole.setdefault(file, config)) != config:
            raise LookupError(f"{file} does not say which of its rows are {other} and which are {config}.")
        return table


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


def _table(files: tuple[Path, ...]) -> Any:
    if len({(file.parent, suffix_of(file)) for file in files}) > 1 or not all(
        len(files) == 1 or _SHARD_NUMBER.search(file.name.partition(".")[0]) for file in files
    ):
        raise InputError(f"{files[0]} and {files[1]} seem to be the same split. Keep one of them.")
    rows, places = [], []
    for record, where in (pair for file in files for pair in read_records(file, any_columns=True)):
        if record is not None and not isinstance(record, dict):
            raise InputError(f"{where}: a row must have named fields, such as question and answer.")
        if record and any(value not in (None, "") for value in record.values()):
            rows.append({field_name(key): value for key, value in record.items()} | record)
            places.append(where)
    if not rows:
        raise InputError(f"{files[0]} has no rows. Copy or export it again.")
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    for name in _ESSENTIAL:
        gaps = [place for place, value in zip(places, columns.get(name, ()), strict=False) if value in (None, "")]
        if 0 < len(gaps) < len(rows) or (gaps and name != "answer"):  # some test sets withhold every answer
            raise InputError(f"{gaps[0]}: the row has no {name}. Fill it in, or remove the row.")
    if suffix_of(files[0]) in DELIMITED_SUFFIXES:
        columns = {name: _typed(cells) for name, cells in columns.items()}
    return datasets.Dataset.from_dict({name: _of_one_type(cells, name, files[0]) for name, cells in columns.items()})


def _typed(cells: list[Any]) -> list[Any]:
    """Restore the types of a table's cells, which are all text: tasks index their choices by whole numbers."""
    with suppress(InputError):
        values = [nested(cell, "", "") for cell in cells]
        if all(
            isinstance(value, list | dict) or (str(value) == cell and type(value) is int)
            for value, cell in zip(values, cells, strict=True)
        ):
            return values
    return cells


def _of_one_type(cells: list[Any], name: str, file: Path) -> Any:
    try:
        return pyarrow.array(cells)
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise InputError(f"{file}: the field {name!a} changes type from row to row ({error}). Give it one.") from None
