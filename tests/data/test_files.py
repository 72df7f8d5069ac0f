import gzip
import json

import pyarrow.parquet
import pytest

from m3q.data import files
from m3q.data.files import MAX_ROW_CHARS, read_rows
from m3q.data.rows import Chat, Text, parse_row
from m3q.errors import InputError

TEXTS = [Text('Café, "noir"'), Text("two\nlines")]
RECORDS = [{"text": row.text} for row in TEXTS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
EXCHANGE = Chat([{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}])


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row for row in read_rows(tmp_path / name) if row]

    return read


SPELLINGS = {
    "plain.jsonl": JSONL,
    "bom-crlf.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-unmarked.jsonl": JSONL.encode("utf-16-le"),
    "packed.JSONL.GZ": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "strings.json": json.dumps([row.text for row in TEXTS]),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"id": [1, 2], "text": [row.text for row in TEXTS]}),
    "pandas.json": json.dumps({"id": {"0": 1, "1": 2}, "text": dict(enumerate(row.text for row in TEXTS))}),
    "split.json": json.dumps({"columns": ["text"], "index": [0, 1], "data": [[row.text] for row in TEXTS]}),
    "comma.csv": 'id,text\n1,"Café, ""noir"""\n2,"two\nlines"\n',
    "titled.csv": 'My export\r\n\r\nID; Text \r\n1;"Café, ""noir"""\r\n;\r\n2;"two\r\nlines"\r\n',
    "one-column.csv": 'text\nCafé, "noir"\n"two\nlines"',
    "tabs.tsv": 'id\ttext\n1\tCafé, "noir"\n2\t"two\nlines"\n'.encode("utf-16"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_to_save_the_rows_reads_the_same(read, name):
    assert read(name, SPELLINGS[name]) == TEXTS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_reads_the_same(read, tmp_path, pack):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "table")
    content = (tmp_path / "table").read_bytes()
    assert read("a.parquet", pack(content)) == TEXTS
    with pytest.raises(InputError, match=r"cut\.parquet is not a whole Parquet file"):
        read("cut.parquet", pack(content[:-20]))


@pytest.mark.parametrize(("short_rows", "where"), [(0, ""), (99, ", row 100")])
def test_parquet_row_past_the_limit_is_refused(tmp_path, short_rows, where):
    table = pyarrow.table({"text": ["a"] * short_rows + ["a" * (MAX_ROW_CHARS + 1)]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match=f"a.parquet{where}: the row is longer than the limit"):
        list(read_rows(tmp_path / "a.parquet"))


def test_lists_are_columns_only_in_a_file_of_one_object_that_is_not_a_row(read):
    assert [row.ids.tolist() for row in read("a.json", '{"input_ids": [[1, 2], [3, 4]]}')] == [[1, 2], [3, 4]]
    assert [row.ids.tolist() for row in read("a.json", '{"input_ids": [1, 2]}')] == [[1, 2]]
    assert read("a.json", json.dumps({"messages": EXCHANGE.messages})) == [EXCHANGE]
    assert read("a.jsonl", '{"text": ["a", "b"]}\n' * 2) == [Text("a\nb")] * 2


def test_content_blocks_keep_their_reasoning_calls_and_results():
    call = {"name": "add", "arguments": {"to": 2}}
    blocks = [
        {"type": "thinking", "thinking": "Add."},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "add", "input": {"to": 2}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "4"}]}
    assert parse_row(
        [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}], ""
    ).messages == [
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Add.",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "4"},
    ]


def test_json_rows_that_straddle_reads_are_whole(read, monkeypatch):
    monkeypatch.setattr(files, "_JSON_CHUNK", 16)
    records = [{"text": "é" * size, "score": float("nan")} for size in range(1, 60)]
    assert read("a.json", json.dumps(records, indent=1)) == [Text(record["text"]) for record in records]


def test_unquoted_tsv_may_start_a_cell_with_a_quote(read):
    assert read("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\tnext\n') == [Text('"Hi," she said'), Text("next")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": EXCHANGE.messages},
        EXCHANGE.messages,
        {"messages": repr(EXCHANGE.messages)},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "2+2?"}]}, EXCHANGE.messages[1]]},
        {"conversations": [{"from": "Human", "value": "2+2?"}, {"from": "chatgpt", "value": "4"}]},
        {"prompt": "2+2?", "completion": "4"},
        {"prompt": EXCHANGE.messages[:1], "completion": EXCHANGE.messages[1:]},
        {"Question": "2+2?", "Answer": 4, "text": None},
        {"instruction": "2+2?", "input": "", "output": "4"},
    ],
)
def test_every_chat_layout_gives_the_same_messages(record):
    assert parse_row(record, "here") == EXCHANGE


@pytest.mark.parametrize("ids", [[1, 2], [1.0, 2.0], ["1", "2"], "[1, 2]", [[1, 2]]])
def test_token_ids_as_exports_write_them(ids):
    assert parse_row({"input_ids": ids}, "here").ids.tolist() == [1, 2]


FAULTS = {
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: the row is not valid JSON"),
    "cut.json": ('[{"text": "a"},\n', "item 2: the row is not valid JSON"),
    "deep.json": ('{"text": ' + "[" * 100_000, "line 1: the row is nested deeper than the limit"),
    "tools.jsonl": (
        json.dumps(
            {"messages": EXCHANGE.messages, "tools": '{"name": "f", "parameters": ' + "[" * 70 + "]" * 70 + "}"}
        ),
        "line 1: the row is nested",
    ),
    "speaker.jsonl": ('[{"role": "narrator", "content": "a"}]', "line 1: the role 'narrator' is not known"),
    "fields.jsonl": (
        '{"text": "a"}\n{"id": 1, "blurb": "b"}\n',
        r"line 2: none of the fields \('id', 'blurb'",
    ),
    "ids.jsonl": ('{"input_ids": [1, 2.5]}\n', "line 1: input_ids is not a flat list of whole numbers"),
    "roles.jsonl": ('{"messages": ["a"]}\n' * 2, "line 1: not every message has a role"),
    "latin.txt": ("one\ncafé\n".encode("latin-1"), "line 2: byte 0xe9 is not UTF-8"),
    "binary.txt": (b"some text, and then \0", "line 1: a NUL byte"),
    "headless.csv": ("just,some words\n", "line 1: 'just,some words' names no known column"),
    "ragged.csv": ("id,text\n1,a\n2,b, c\n", "line 3: 3 cells under 2 column names"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: a quote is left open"),
    "cut.txt.gz": (gzip.compress(b"words " * 99)[:-9], "is damaged or cut short"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "sheet.xlsx": ("PK", "the suffix names no known format"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_bad_file_is_refused_by_name_line_and_cause(read, name):
    content, message = FAULTS[name]
    with pytest.raises(InputError, match=f"{name}[,:]? {message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", "text\n")])
def test_row_past_the_limit_is_refused(read, name, start):
    with pytest.raises(InputError, match="line 2: the row is longer than the limit of 16,000,000"):
        read(name, start + "a" * (MAX_ROW_CHARS + 1) + '"}\n')
