"""What a row of data can be, and how to tell from its fields."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from m3q.configs.stored import require_shallow, too_deep
from m3q.errors import InputError

MAX_ROW_CHARS = 16_000_000

_TOKENS = ("input_ids", "token_ids")
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "document", "body", "sentence", "code")
_PROMPTS = ("prompt", "question", "instruction", "problem", "query", "input")
_REPLIES = ("completion", "response", "solution", "answer", "output")
_SPEAKERS = {
    "system": ("developer", "root"),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"),
    "tool": ("function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, others in _SPEAKERS.items() for name in (role, *others)}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
KNOWN_FIELDS = "text, messages, conversations, prompt and completion, question and answer, or input_ids"


@dataclass(frozen=True)
class Text:
    text: str
    running: bool = False  # a passage of a longer text, not a document of its own


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # role and content; maybe reasoning_content and tool_calls
    tools: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    where: str  # the vocabulary is checked later, and that error names the line too


Row = Text | Chat | Tokens


def field_name(key: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def holds_rows(names: Collection[str]) -> bool:
    """Whether a record with these fields is one that `parse_row` reads."""
    return any(name in names for name in (*_TOKENS, *_CHATS, *_TEXTS, *_PROMPTS))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(field_name(key) in ("role", "from") for key in value)


def parse_row(record: Any, where: str) -> Row | None:
    """The row in one record of a file or dataset, or None if it is blank."""
    try:
        row = _row(record, where)
    except RecursionError:
        raise too_deep(f"{where}: the row") from None
    if isinstance(row, Chat):
        require_shallow([row.messages, row.tools], f"{where}: the row")
    return row


def _row(record: Any, where: str) -> Row | None:
    if _blank(record):
        return None
    if isinstance(record, str):
        return Text(record)
    if isinstance(record, list):
        return _chat(record, {}, where) if is_message(record[0]) else _tokens(record, None, where)
    if not isinstance(record, dict):
        raise InputError(f"{where}: a bare {type(record).__name__} is no row. Give it {KNOWN_FIELDS}.")

    # Tables give every row every column, so an empty field counts as absent.
    fields = {field_name(key): value for key, value in record.items() if not _blank(value)}
    if name := _first(fields, _TOKENS):
        return _tokens(fields[name], fields.get("attention_mask"), where)
    if name := _first(fields, _CHATS):
        return _chat(nested(fields[name], name, where), fields, where)
    prompt, reply, text = _first(fields, _PROMPTS), _first(fields, _REPLIES), _first(fields, _TEXTS)
    if prompt and reply and text != "text":
        return _exchange(fields, prompt, reply, where)
    if name := text or prompt or reply:
        value = fields[name]
        if isinstance(value, list) and is_message(value[0]):
            return _chat(value, fields, where)
        return Text(_string(value, name, where))
    if not fields or holds_rows([field_name(key) for key in record]):
        return None
    found = ", ".join(ascii(key)[:40] for key in list(record)[:12])
    raise InputError(f"{where}: none of the fields ({found}) is known. Name them {KNOWN_FIELDS}.")


def _blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def nested(value: Any, name: str, where: str) -> Any:
    """A list or object, which a table cell holds as JSON or, written by pandas, as Python."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise InputError(f"{where}: {name} holds {value[:40]!a}, not a list. Write it as a JSON list.")


def _string(value: Any, name: str, where: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list):
        # Content in parts: images and audio have no text, and add nothing.
        parts = (part.get("text") if isinstance(part, dict) else part for part in value)
        return "\n".join(part for part in parts if isinstance(part, str))
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    raise InputError(f"{where}: {name} holds {type(value).__name__}, not text. Store it as a string.")


def _tokens(value: Any, mask: Any, where: str) -> Tokens | None:
    ids = _integers(value, "input_ids", where)
    if mask is not None:
        keep = _integers(mask, "attention_mask", where)
        if len(keep) != len(ids):
            raise InputError(
                f"{where}: {len(ids)} input_ids, but an attention_mask of {len(keep)}. Make them one length."
            )
        ids = ids[keep != 0]
    return Tokens(ids, where) if len(ids) else None


def _integers(value: Any, name: str, where: str) -> np.ndarray:
    value = nested(value, name, where)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a tokenizer's batch of one
    if isinstance(value, list) and (kinds := set(map(type, value))) <= {int, float, str}:
        with suppress(OverflowError, ValueError):
            ids = np.array(value, dtype=np.int64)
            # Exports write 12 as 12.0 or "12"; 12.5 is no id.
            if float not in kinds or np.array_equal(ids, np.array(value, dtype=np.float64)):
                return ids
    raise InputError(f"{where}: {name} is not a flat list of whole numbers. Write it like [12, 7, 305].")


def _exchange(fields: dict[str, Any], prompt: str, reply: str, where: str) -> Chat | None:
    def turns(name: str, role: str) -> list[Any]:
        value = fields[name]
        if isinstance(value, list) and is_message(value[0]):
            return value
        text = _string(value, name, where)
        if name == "instruction" and "input" in fields:
            text += "\n\n" + _string(fields["input"], "input", where)
        return [{"role": role, "content": text}]

    return _chat(turns(prompt, "user") + turns(reply, "assistant"), fields, where)


def _chat(turns: Any, fields: dict[str, Any], where: str) -> Chat | None:
    if not isinstance(turns, list) or not all(map(is_message, turns)):
        raise InputError(f'{where}: not every message has a role. Write [{{"role": "user", "content": "..."}}, ...].')
    messages = [_message(part, where) for turn in turns for part in _without_blocks(turn)]
    if not any(message["content"].strip() or len(message) > 2 for message in messages):
        return None
    if "system" in fields and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _string(fields["system"], "system", where)})
    tools = nested(fields.get("tools", []), "tools", where)
    return Chat(messages, tools if isinstance(tools, list) else [tools])


def _without_blocks(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Logs of Anthropic's API keep reasoning, calls and their results among the content's parts."""
    fields = {field_name(key): value for key, value in turn.items()}
    parts = fields.get("content")
    if not isinstance(parts, list):
        return [fields]

    def blocks(kind: str) -> list[dict[str, Any]]:
        return [part for part in parts if isinstance(part, dict) and part.get("type") == kind]

    if thoughts := blocks("thinking"):
        fields["reasoning_content"] = [part.get("thinking") for part in thoughts]
    if calls := blocks("tool_use"):
        fields["tool_calls"] = [{"name": part.get("name"), "arguments": part.get("input")} for part in calls]
    results = [{"role": "tool", "content": part.get("content")} for part in blocks("tool_result")]
    return results if len(results) == len(parts) > 0 else [*results, fields]


def _message(fields: dict[str, Any], where: str) -> dict[str, Any]:
    role = field_name(fields.get("role") or fields.get("from"))
    body = _first(fields, ("content", "value", "text"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if body is None and not calls:
        raise InputError(f'{where}: a message from {role!a:.40} has no content. Put its text in "content".')
    content = _string(fields[body], body, where) if body else ""
    if role in ("function_call", "tool_call"):  # ShareGPT's way to write a call
        role, content, calls = "assistant", "", content
    if role not in _ROLES:  # a template would drop the turn in silence
        raise InputError(f"{where}: the role {role!a:.40} is not known. Use one of {', '.join(_SPEAKERS)}.")
    message: dict[str, Any] = {"role": _ROLES[role], "content": content}

    reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
    if not reasoning and message["role"] == "assistant" and (thought := _THOUGHT.match(content)):
        reasoning, message["content"] = thought[1], content[thought.end() :]
    if not _blank(reasoning):
        message["reasoning_content"] = _string(reasoning, "reasoning", where).strip()
    if calls:
        calls = nested(calls, "tool_calls", where)
        message["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f'{where}: a tool call has no name. Write {{"name": "...", "arguments": {{...}}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # API logs hold the arguments as a string; templates loop over them as an object.
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = {"input": arguments}
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
