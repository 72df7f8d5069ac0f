"""The built-in corpus, for a machine that cannot reach the default datasets.

The .txt files here are model-written. A line of `%%` ends a document, and in a chat a line such as `@user`
starts a turn. Small requests read only the top of each file, so the tops vary the most.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any

from m3q.data.corpus import generated, shipped
from m3q.data.rows import Row, parse_row
from m3q.data.windows import Request, Sample

NAME = "built-in corpus"
# About what the written text holds. A larger request would be mostly Python's library and generated text.
WRITTEN_TOKENS = 16_384
_TURN = re.compile(r"^@(system|tools|user|think|call|tool|assistant)\n", re.MULTILINE)


def samples(request: Request, counts: Counter[str]) -> list[Sample]:
    seed, excerpt_chars = request.seed, 2 * request.length
    # A weight is the windows among the first sixteen. Below a half there are none: generated text
    # comes in only for large requests, once the written text has had its turn.
    kinds = (
        (5, written("prose")),
        (3, written("chats")),
        (2, written("maths")),
        (2, written("languages")),
        (1, written("code")),
        (1, written("records")),
        (1, shipped.library_source(seed, excerpt_chars)),
        (0.8, shipped.language_reference(seed, excerpt_chars)),
        (0.4, generated.distinct(generated.maths_problem, seed)),
        (0.15, generated.distinct(generated.tool_chat, seed)),
        (0.05, generated.distinct(generated.json_order, seed)),
    )
    return [Sample(NAME, _rows(records, counts), weight=weight) for weight, records in kinds]


def written(kind: str) -> Iterator[Any]:
    return documents((files(__package__) / f"{kind}.txt").read_text(encoding="utf-8"))


def documents(text: str) -> Iterator[Any]:
    """The records of a file in this folder's notation."""
    for document in text.rstrip("\n").split("\n%%\n"):
        yield _chat(document) if _TURN.match(document) else document


def _chat(document: str) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    tools, thought = [], None
    parts = _TURN.split(document)
    for tag, body in zip(parts[1::2], map(str.strip, parts[2::2]), strict=True):
        if tag == "tools":
            tools = [{"type": "function", "function": tool} for tool in json.loads(body)]
        elif tag == "think":
            thought = body
        else:
            turn = {"role": "assistant", "tool_calls": body} if tag == "call" else {"role": tag, "content": body}
            messages.append({**turn, "reasoning": thought})
            thought = None
    return {"messages": messages, "tools": tools}


def _rows(records: Iterable[Any], counts: Counter[str]) -> Iterator[tuple[int, Row]]:
    for place, record in enumerate(records):
        if row := parse_row(record, NAME):
            counts["rows"] += 1
            yield place, row
