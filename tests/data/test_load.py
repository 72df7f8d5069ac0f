import hashlib
import struct
import tracemalloc

import numpy as np
import pytest

from m3q.data import windows
from m3q.errors import InputError

CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


def no_tokenizer():
    raise AssertionError("the tokenizer was loaded")


def test_short_blank_chat_and_long_rows_are_packed_templated_cut_and_counted(load, jsonl, tokenizer, said):
    short = [{"text": f"short r {index:02}"} for index in range(20)]
    result = load(jsonl([{"text": "x" * 100_000}, None, CHAT, *short]), samples=5, seq_len=69)

    # 20 rows of BOS + 10 + EOS, a chat of 27, and one window + EOS of the long row: 337 tokens.
    assert result.windows.shape == (4, 69)
    assert result.windows.dtype == np.int64
    assert tokenizer.decode(result.windows.ravel()).count("x") == 68
    assert {name: total for name, total in result.counts.items() if not name.endswith("_tokens")} == {
        "rows": 22, "blank": 1, "used": 22, "packed": 21, "templated": 1, "plain": 0, "cut": 1,
    }  # fmt: skip
    assert said == [
        "Calibration: the data fills only 4 of the 5 windows asked for.",
        "Calibration: 4 × 69 tokens from rows.jsonl. "
        "Rows: 22 read, 1 blank skipped, 22 used (21 packed, 1 templated, 1 cut). "
        "Tokens by role: 90% text, 4% user, 6% assistant.",
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("content", ["", "\n \n"])
def test_empty_file_is_refused_before_the_tokenizer_loads(load, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name} is empty"):
        load(tmp_path / name, load_tokenizer=no_tokenizer)


@pytest.mark.parametrize("seq_len", [None, 512])
@pytest.mark.parametrize(("samples", "expected"), [(None, 64), (64, 64), (5, 5), (100, 64)])
def test_token_rows_of_one_length_are_the_windows_in_file_order(load, jsonl, seq_len, samples, expected):
    rows = np.random.default_rng(0).integers(0, 258, (64, 512))
    path = jsonl({"input_ids": row} for row in rows.tolist())
    result = load(path, samples=samples, seq_len=seq_len, load_tokenizer=no_tokenizer)
    assert result.windows.tolist() == rows[:expected].tolist()
    assert result.sources == ("rows.jsonl",)


def test_token_rows_of_mixed_length_are_joined_without_their_padding(load, jsonl):
    rows = [{"input_ids": [5] * 30 + [9] * 4, "attention_mask": [1] * 30 + [0] * 4}, {"input_ids": [6] * 34}]
    assert load(jsonl(rows), load_tokenizer=no_tokenizer).windows.tolist() == [[5] * 30 + [6] * 34]


def test_one_huge_row_of_ids_is_cut_into_windows(load, jsonl):
    assert load(jsonl([{"input_ids": [7] * 40_000}])).windows.shape == (8, 64)


def test_digest_covers_shape_and_ids(load, jsonl):
    expected = hashlib.sha256(struct.pack("<34q", 1, 32, *range(32))).hexdigest()
    assert load(jsonl([{"input_ids": list(range(32))}])).digest == expected


@pytest.mark.parametrize("bad", [258, -100])
def test_id_outside_the_vocabulary_is_refused_with_its_line(load, jsonl, bad):
    with pytest.raises(InputError, match=rf"rows.jsonl, line 3: token id {bad} is outside .*0 to 257"):
        load(jsonl([{"input_ids": [1] * 40}, None, {"input_ids": [1, bad]}]))


def test_tokenizer_of_a_larger_model_is_refused(load, jsonl):
    with pytest.raises(InputError, match="the vocabulary has 10"):
        load(jsonl([{"text": "words " * 20}]), vocab_size=10)


def test_data_shorter_than_the_default_window_shortens_it(load, jsonl, tokenizer, said):
    result = load(jsonl([{"text": "first row"}, {"text": "second row"}]), jsonl([CHAT], "chat.jsonl"))
    text = tokenizer.decode(result.windows[0])
    assert text == "<s>first row</s><s>second row</s><s>[user]Hi</s>[assistant]Hello</s>"
    assert said[0] == "Calibration: the data is less than one window of 64; using one of 50 tokens."


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (10, {}, "12 tokens are too few"),
        (40, {"seq_len": 64}, "42 tokens do not fill one window of --seq-len 64"),
    ],
)
def test_requests_that_cannot_be_met_are_refused(load, jsonl, size, options, message):
    with pytest.raises(InputError, match=message):
        load(jsonl([{"text": "a" * size}]), **options)


def test_txt_is_running_text_with_no_separators(load, tmp_path, tokenizer):
    text = "".join(f"line {index:03} of the running text.\n\n" for index in range(64)) + "x" * 64
    (tmp_path / "book.txt").write_text(text)
    result = load(tmp_path / "book.txt", samples=100)
    assert sorted(map(tokenizer.decode, result.windows)) == sorted(
        text[start : start + 64] for start in range(0, len(text), 64)
    )


def test_a_few_long_rows_share_the_windows_equally(load, jsonl):
    result = load(jsonl([{"input_ids": [7] * 9000}, {"input_ids": [8] * 5000}]))
    assert sorted(result.windows[:, 0]) == [7] * 4 + [8] * 4


def test_sources_alternate_until_one_runs_out(load, jsonl):
    large = jsonl([{"input_ids": [7] * 64}] * 20, "large.jsonl")
    small = jsonl([{"input_ids": [8] * 64}] * 2, "small.jsonl")
    assert load(large, small, samples=7).windows[:, 0].tolist() == [7, 8, 7, 8, 7, 7, 7]


def test_source_smaller_than_a_window_is_still_used(load, jsonl):
    large = jsonl([{"input_ids": [7] * (10 + index % 2)} for index in range(200)], "large.jsonl")
    result = load(large, jsonl([{"input_ids": [8] * 20}], "tiny.jsonl"))
    assert (result.windows == 8).sum() == 20
    assert result.sources == ("large.jsonl", "tiny.jsonl")


def test_source_named_twice_is_not_repeated(load, jsonl):
    path = jsonl([{"input_ids": [7] * 64}] * 3)
    assert len(load(path, path).windows) == 3


def test_sorted_file_is_sampled_throughout_and_the_seed_decides_how(load, jsonl):
    path = jsonl({"input_ids": [index // 1000] * (15 + index % 2)} for index in range(2000))
    first, again, other = (load(path, samples=64, seed=seed) for seed in (1, 1, 2))
    assert first.digest == again.digest != other.digest
    assert 0.35 < first.windows.mean() < 0.65
    assert 0.2 < first.windows[:16].mean() < 0.8


def test_memory_does_not_grow_with_the_file(load, jsonl):
    def peak(rows):
        path = jsonl([{"text": "word " * 400}] * rows)
        tracemalloc.start()
        load(path)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    small = peak(500)
    assert peak(5000) < 1.2 * small


def test_reading_a_huge_source_stops_and_says_so(load, jsonl, said, monkeypatch):
    monkeypatch.setattr(windows, "SCAN_CHARS", 20_000)
    load(jsonl([{"text": "a" * 100}] * 1000))
    assert said[0] == "Calibration: rows.jsonl is large; sampling from its first 201 rows."


def test_folder_under_home_is_read_without_its_side_files(load, jsonl, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    jsonl([{"input_ids": [7] * 32}], "mes données/a.jsonl")
    jsonl([{"input_ids": [8] * 32}], "mes données/more/b.JSONL")
    jsonl([{"input_ids": [9] * 32}], "mes données/.cache/c.jsonl")
    (tmp_path / "mes données/README.md").write_text("About this data")
    result = load("~/mes données")
    assert result.windows[:, 0].tolist() == [7, 8]
    assert result.sources == ("mes données",)


@pytest.mark.parametrize("spec", ["typo/train.jsonl", "data/train", "train", "./a/b", "~nobody-here/x", ""])
def test_mistyped_path_is_no_such_file_and_never_a_dataset(load, tmp_path, monkeypatch, spec):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match=r"no such file or folder\. Check the path"):
        load(spec)
