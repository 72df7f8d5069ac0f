"""Logs as servers and agents write them: no row is read in part, and the windows cover the conversations."""

import json
import random
import re
import string

import pytest

from m3q.data.rows import parse_row
from m3q.errors import InputError
from m3q.eval.text import text_tokens, text_windows

ASKED, REPLY = [{"role": "user", "content": "2+2?"}], {"role": "assistant", "content": "4"}
RESPONSE = {"id": "1", "choices": [{"index": 0, "message": REPLY | {"refusal": None}, "finish_reason": "stop"}]}
PARTS = [{"type": "output_text", "text": "4"}]


@pytest.mark.parametrize(
    "record",
    [
        {"request": {"model": "m", "messages": ASKED}, "response": RESPONSE},
        {"request": json.dumps({"messages": ASKED}), "response": json.dumps(RESPONSE)},
        {"request": {"body": {"messages": ASKED}}, "response": {"status_code": 200, "body": RESPONSE}},
        {"request": {"prompt": "2+2?"}, "response": {"choices": [{"text": "4", "finish_reason": "stop"}]}},
        {"request": {"input": "2+2?"}, "response": {"output": [{"role": "assistant", "content": PARTS}]}},
        {"request": {"messages": ASKED}, "response": {"type": "message", "role": "assistant", "content": PARTS}},
        {"messages": ASKED, "response": RESPONSE},
        {"messages": [*ASKED, REPLY], "response": RESPONSE},
        {"messages": ASKED, "response": "4"},
        {"messages": ASKED, **RESPONSE},
        {"custom_id": "1", "body": {"messages": [*ASKED, REPLY]}},
        {"input": {"messages": ASKED}, "output": REPLY},
        {"prompt": "2+2?", "chosen": "4", "rejected": "5"},
        {"prompt": "2+2?", "chosen": [*ASKED, REPLY], "rejected": [*ASKED, REPLY | {"content": "5"}]},
        {"prompt": ASKED, "chosen": [REPLY]},
        {"chosen": [*ASKED, REPLY], "rejected": ASKED},
        {"text": "2+2?", "response": "4"},
    ],
)
def test_logged_row_gives_the_clean_chat(record):
    assert parse_row(record, "here").messages == [*ASKED, REPLY]


def test_every_part_of_a_prompt_is_read():
    record = {"system_prompt": "S", "history": [["a", "b"]], "instruction": "I", "context": "C", "response": "R"}
    assert [each["content"] for each in parse_row(record, "here").messages] == ["S", "a", "b", "I\n\nC", "R"]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"prompt": "2+2?", "generation": "It is four."}, "'generation' would be left unread"),
        ({"messages": ASKED, "result": RESPONSE}, "'result' would be left unread"),
        ({"messages": ASKED, "response": {"candidates": [1]}}, r"response holds an object \('candidates'\)"),
        ({"messages": ASKED, "response": [{"choices": [{"delta": REPLY}]}]}, r"an object \('choices'\)"),
        ({"body": {"contents": [1]}}, r"body holds an object \('contents'\)"),
        ({"request": {"contents": [1]}, "response": RESPONSE}, "'contents'"),
    ],
)
def test_unknown_shape_is_refused_with_its_fields(record, named):
    with pytest.raises(InputError, match=named):
        parse_row(record, "here")


def words(seed, size):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " " * 5, k=size))


def turn(role, content):
    return {"role": role, "content": content}


SHARED = words("shared", 3000)


def exchange(number):
    return [turn("user", f"Q{number} {words(f'q{number}', 40)}"), turn("assistant", f"A{number}: {words(number, 80)}")]


LOGS = {
    "system prompt": lambda n: {"messages": [turn("system", SHARED), *exchange(n)]},
    "dated system prompt": lambda n: {"messages": [turn("system", f"Day {n}. {SHARED} In /{n}"), *exchange(n)]},
    "tools": lambda n: {"tools": [{"name": "f", "description": SHARED}], "messages": exchange(n)},
    "document": lambda n: {"messages": [turn("user", f"{SHARED} Q{n}"), exchange(n)[1]]},
    "examples": lambda n: {"messages": [turn("user", SHARED), turn("assistant", "Yes."), *exchange(n)]},
    "own long context": lambda n: {"messages": [turn("user", words(-n - 0.5, 3000)), exchange(n)[1]]},
    "growing history": lambda n: {"messages": [each for m in range(n - n % 20, n + 1) for each in exchange(m)]},
}


@pytest.mark.parametrize("kind", LOGS)
def test_windows_cover_the_conversations_and_do_not_repeat_a_prefix(load, jsonl, tokenizer, said, kind):
    path = jsonl(map(LOGS[kind], range(100)))
    found = load(path, samples=8, seq_len=512)
    assert found.counts["assistant_tokens"] > 0.3 * 4096 and "% assistant" in said[-1]
    for windows in found.windows.tolist(), [window[:, 0] for window in text_windows(path, tokenizer, 8, 512, 258, [])]:
        assert [len(window) for window in windows] == [512] * 8
        text = "".join(map(tokenizer.decode, windows))
        replies = re.findall(r"A\d+: ", text)
        assert len(set(replies)) >= 12 and len(replies) <= 1.2 * len(set(replies))
        assert all(text.count(SHARED[at : at + 40]) <= 1 for at in range(0, 2960, 20))


def test_system_prompt_fills_no_window_even_where_chats_are_few(jsonl, tokenizer):
    windows = text_windows(jsonl(chats(range(10))), tokenizer, 8, 512, 258, [])
    assert len(windows) == 3 and all("[assistant]" in tokenizer.decode(window[:, 0]) for window in windows)


def test_long_conversations_give_late_turns_too(load, jsonl, tokenizer):
    rows = ({"messages": [each for m in range(50) for each in exchange(100 * n + m)]} for n in range(20))
    text = tokenizer.decode(load(jsonl(rows), samples=16, seq_len=512).windows.ravel())
    numbers = [int(number) for number in re.findall(r"A(\d+): ", text)]
    assert len({number // 100 for number in numbers}) >= 14
    assert {number % 100 // 17 for number in numbers} == {0, 1, 2}


def test_share_of_tokens_by_role_is_counted(load, jsonl, said):
    row = [turn("system", "s" * 10), turn("user", "u" * 13), turn("assistant", "a" * 48)]
    counts = load(jsonl([row]), samples=1, seq_len=100).counts
    assert [counts[f"{role}_tokens"] for role in ("system", "user", "assistant")] == [20, 20, 60]
    assert said[-1].endswith("Tokens by role: 20% system, 20% user, 60% assistant.")


@pytest.mark.parametrize("shape", [lambda text: {"text": text}, lambda text: {"prompt": text, "completion": text}])
def test_huge_row_is_tokenized_only_as_far_as_needed(jsonl, tokenizer, monkeypatch, shape):
    sizes, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda s, text, **k: sizes.append(len(text)) or call(s, text, **k))
    assert len(text_tokens(jsonl([shape(SHARED * 500)]), tokenizer, 512)) == 512
    assert max(sizes) < 20_000


def chats(numbers):
    return [{"messages": [turn("system", SHARED), *exchange(n)]} for n in numbers]


def documents(numbers):
    return [{"text": f"{SHARED[:200]} {words(n, 400)}"} for n in numbers]


def ids(numbers):
    return [{"input_ids": list(words(n, 256).encode())} for n in numbers]


@pytest.mark.parametrize("rows", [chats, documents, ids])
def test_calibration_data_is_refused_as_text_and_held_out_data_is_not(load, jsonl, tokenizer, rows):
    manifest = json.loads(json.dumps(load(jsonl(rows(range(200))), samples=8, seq_len=256).describe()))
    assert not any(SHARED[at : at + 12] in json.dumps(manifest) for at in range(2988))
    for numbers in range(200), range(199, -1, -1), range(100, 300), [*range(900, 950), *range(50)]:
        with pytest.raises(InputError, match="calibrated on"):
            text_windows(jsonl(rows(numbers), "renamed.jsonl"), tokenizer, 2, 256, 258, [manifest])
    for count in (1, 8):
        assert len(text_windows(jsonl(rows(range(200, 400))), tokenizer, count, 256, 258, [manifest])) == count


def test_calibration_text_is_known_in_another_format_or_as_token_ids(load, jsonl, tmp_path, tokenizer):
    lines = [words(n, 300) for n in range(40)]
    (tmp_path / "book.txt").write_text("\n".join(lines))
    (tmp_path / "wrapped.txt").write_text("A title\n" + "".join(lines).replace(" ", "\r\n"))
    manifest = load(tmp_path / "book.txt", samples=40, seq_len=256).describe()
    tokenized = jsonl([{"input_ids": tokenizer("\n".join(lines[5:]))["input_ids"]}], "ids.jsonl")
    for path in tmp_path / "wrapped.txt", jsonl([{"text": line} for line in lines[::-1]]), tokenized:
        with pytest.raises(InputError, match="calibrated on"):
            text_windows(path, tokenizer, 4, 256, 258, [manifest])


def test_manifest_without_a_fingerprint_still_knows_its_data(load, jsonl, tokenizer):
    manifest = load(jsonl(documents(range(30))), seq_len=256).describe()
    del manifest["fingerprint"]
    with pytest.raises(InputError, match="calibrated on"):
        text_windows(jsonl(documents(range(30)), "renamed.jsonl"), tokenizer, 2, 64, 258, [manifest])
    assert text_windows(jsonl(documents(range(30, 50))), tokenizer, 2, 64, 258, [manifest])
