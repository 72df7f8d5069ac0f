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
