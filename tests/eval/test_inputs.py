"""`--text` and `--data` in the forms that people have them."""

import csv
import gzip
import json

import pyarrow.parquet
import pytest

from m3q.data import load_calibration
from m3q.errors import InputError
from m3q.eval.tasks.data import datasets, rows_from
from m3q.eval.text import text_tokens
from tests import tiny

SUFFIXES = [f"{suffix}{packed}" for suffix in (".jsonl", ".json", ".csv", ".tsv", ".parquet") for packed in ("", ".gz")]
ASKED, ANSWER = 'Café, "noir"?\nWhy?', "It is what they serve here."
CHAT = f"<s>[user]{ASKED}</s>[assistant]{ANSWER}</s>"
SHAPES = [
    ({"text": ASKED + ANSWER}, f"{ASKED}{ANSWER}</s>"),
    ({"messages": [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]}, CHAT),
    ({"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]}, CHAT),
    ({"Prompt": ASKED, "Completion": ANSWER}, CHAT),
    ({"question": ASKED, "answer": ANSWER}, CHAT),
    ({"input_ids": [64, 65] * 20}, "ab" * 20),
]


def save(path, rows):
    plain = path.with_name(path.name.removesuffix(".gz"))
    if plain.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), plain)
    elif plain.suffix in (".csv", ".tsv"):
        with plain.open("w", newline="", encoding="utf-8-sig") as file:
            lines = [["An export"], [], rows[0], *(row.values() for row in rows)]
            csv.writer(file, "excel" if plain.suffix == ".csv" else "excel-tab").writerows(lines)
    else:
        plain.write_text(json.dumps(rows) if plain.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    if path != plain:
        plain.rename(path).write_bytes(gzip.compress(path.read_bytes()))
    return path


def split_of(folder, name="acme/quiz"):
    with rows_from(folder):
        return datasets.load_dataset(name)["test"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_row_shape_gives_calibration_and_kl_the_same_tokens(tmp_path, suffix):
    tokenizer = tiny.tokenizer()
    request = {"samples": None, "seq_len": None, "default_samples": 1, "default_seq_len": 99, "seed": 0, "say": print}
    for row, text in SHAPES:
        path, expected = save(tmp_path / f"rows{suffix}", [row]), tokenizer(text)["input_ids"]
        found = load_calibration([str(path)], load_tokenizer=lambda: tokenizer, vocab_size=tiny.VOCABULARY, **request)
        assert found.windows.tolist() == [expected]
        assert text_tokens(path, tokenizer, 99) == text_tokens(tmp_path, tokenizer, 99) == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_task_rows_keep_their_names_and_types(tmp_path, suffix):
    rows = [{"ctx": "12", "endings": ["a", "b, c"], "goldIndex": 1, "code_": "007"}, {"ctx": ASKED}]
    rows[1] = rows[0] | rows[1]
    save(tmp_path / f"quiz-test{suffix}", rows)
    assert split_of(tmp_path).select_columns(list(rows[0])).to_list() == rows


def test_field_that_the_first_row_lacks_is_kept(tmp_path):
    save(tmp_path / "test.jsonl", [{"question": "a"}, {"question": "b", "hint": "c"}])
    assert list(split_of(tmp_path)["hint"]) == [None, "c"]


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"answer": "1"}, "line 1: the row has no question"),
        ({"question": "a", "answer": None}, "line 1: the row has no answer"),
        ({"question": "a", "answer": 1}, "'answer' changes type"),
    ],
)
def test_task_row_that_would_be_scored_wrongly_is_refused(tmp_path, first, message):
    save(tmp_path / "test.jsonl", [first, {"question": "b", "answer": "two"}])
    with pytest.raises(InputError, match=message):
        split_of(tmp_path)


def counts_of(folder, *configs):
    with rows_from(folder):
        return [len(datasets.load_dataset("cais/mmlu", config)["test"]) for config in configs]


@pytest.mark.parametrize(("column", "label"), [("subject", "virology"), ("Category", "Virology")])
def test_file_that_holds_several_configs_gives_each_its_own_rows(tmp_path, column, label):
    save(tmp_path / "mmlu-test.jsonl", [{"question": "a", column: name} for name in ["anatomy"] * 3 + [label] * 5])
    assert counts_of(tmp_path, "anatomy", "virology", "all") == [3, 5, 8]


@pytest.mark.parametrize(
    ("fields", "message"), [({"subject": "anatomy"}, "no rows whose subject is virology"), ({}, "does not say which")]
)
def test_config_is_never_scored_on_the_rows_of_another(tmp_path, fields, message):
    save(tmp_path / "mmlu-test.jsonl", [{"question": "a", **fields}])
    assert counts_of(tmp_path, "anatomy") == [1]
    with pytest.raises(InputError, match=rf"{message}.* Add them as mmlu-virology-test\.jsonl"):
        counts_of(tmp_path, "anatomy", "virology")


def test_task_rows_that_datasets_saved_to_disk_are_read(tmp_path):
    rows = [{"question": "a", "choices": ["b", "c"], "answer": number} for number in range(4)]
    splits = {"test": datasets.Dataset.from_list(rows), "train": datasets.Dataset.from_list(rows[:2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "quiz", num_shards={"test": 2, "train": 1})
    assert split_of(tmp_path).to_list() == split_of(tmp_path / "quiz").to_list() == rows
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "quiz")  # it leaves the two earlier shards there
    with rows_from(None):  # as a task file's dataset_path
        assert datasets.load_dataset(str(tmp_path / "quiz"))["test"].to_list() == split_of(tmp_path).to_list() == rows
    splits["test"].save_to_disk(tmp_path / "rows")
    assert split_of(tmp_path / "rows").to_list() == split_of(tmp_path / "quiz/test").to_list() == rows


def test_saved_rows_are_known_by_what_datasets_recorded_whatever_their_folder_is_called(tmp_path):
    for folder, config, count in (("first", "anatomy", 1), ("second", "virology", 2)):
        info = datasets.DatasetInfo(dataset_name="mmlu", config_name=config)
        datasets.Dataset.from_list([{"question": "a"}] * count, info=info, split="test").save_to_disk(tmp_path / folder)
    assert counts_of(tmp_path, "anatomy", "virology") == [1, 2]
