"""What a row of data can be, and how to tell from its fields. A row is read whole, or it is refused."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from m3q.configs.stored import require_shallow, too_deep
from m3q.data.messages import (
    Message,
    field_name,
    is_blank,
    is_message,
    listed,
    literal,
    nested,
    read_messages,
    read_tools,
    text_of,
)
from m3q.errors import InputError

_TOKENS = ("input_ids", "token_ids")
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "document", "body", "sentence", "code")
_PROMPTS = ("prompt", "question", "instruction", "problem", "query", "input")
_REPLIES = ("completion", "response", "chosen", "solution", "answer", "output", "reply", "target", "response_body")
# These belong to a prompt, and follow it in the user's turn.
_PROMPT_PARTS = (*_PROMPTS[1:], *_TEXTS[1:], "context", "passage", "options", "choices")
_SYSTEMS = ("system", "system_prompt", "instructions")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_REQUESTS = ("request", "request_body", "body", "payload", "kwargs", "params", "input", "prompt")
_READ = {*_CHATS, *_PROMPTS, *_REPLIES, *_PROMPT_PARTS, *_SYSTEMS, "history", "tools", "functions", "rejected", "error"}
KNOWN_FIELDS = "text, messages, conversations, prompt and completion, question and answer, or input_ids"


@dataclass(frozen=True)
class Text:
    text: str
    running: bool = False  # a passage of a longer text, not a document of its own


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    # For an excerpt: the message that it starts at. Those before it only make the chat valid for a template.
    start: int | None = None


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    where: str  # the vocabulary is checked later, and that error names the line too


Row = Text | Chat | Tokens


def holds_rows(names: Collection[str]) -> bool:
    """Whether a record with these fields is one that `parse_row` reads."""
    return any(name in names for name in (*_TOKENS, *_CHATS, *_TEXTS, *_PROMPTS, "request", "request_body", "chosen"))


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
    if is_blank(record):
        return None
    if isinstance(record, str):
        return Text(record)
    if isinstance(record, list):
        return _chat(record, {}, where) if is_message(record[0]) else _tokens(record, None, where)
    if not isinstance(record, dict):
        raise InputError(f"{where}: a bare {type(record).__name__} is no row. Give it {KNOWN_FIELDS}.")

    fields = _fields(record)
    if name := _first(fields, _TOKENS):
        return _tokens(fields[name], fields.get("attention_mask"), where)
    fields = _with_request(fields, where)
    if name := _first(fields, _CHATS):
        return _answered(nested(fields[name], name, where), fields, where)
    prompt, reply, text = _first(fields, _PROMPTS), _first(fields, _REPLIES), _first(fields, _TEXTS)
    if text and _are_messages(fields[text]):
        return _answered(fields.pop(text), fields, where)
    is_answered = reply not in (None, "target") or _has_choices(fields)  # beside a text, a target is a label
    if text and not prompt and is_answered and not (reply and str(fields[reply]) in str(fields[text])):
        return _answered([{"role": "user", "content": text_of(fields.pop(text), text, where)}], fields, where)
    if (
        prompt
        and text != "text"
        and (reply or is_answered or _are_messages(fields[prompt]) or _first(fields, _SYSTEMS))
    ):
        return _answered(_asked(fields, prompt, where), fields, where)
    if text and (text == "text" or not prompt):
        return Text(text_of(fields[text], text, where))
    if name := prompt or reply:
        if _are_messages(fields[name]):
            return _chat(fields[name], fields, where)
        _require_all_read(fields, where, is_whole=False)
        return Text(_prompt_text(fields, name, where))
    if not fields or holds_rows([field_name(key) for key in record]):
        _require_all_read(fields, where, is_whole=True)
        return None
    raise InputError(f"{where}: none of the fields ({listed(record)}) is known. Name them {KNOWN_FIELDS}.")


def _fields(record: dict[Any, Any]) -> dict[str, Any]:
    """Tables give every row every column, so an empty field counts as absent. They also hold objects as text."""
    fields = {field_name(key): value for key, value in record.items() if not is_blank(value)}
    for name in fields.keys() & {*_REQUESTS, *_REPLIES, "choices", "history"}:
        if isinstance(text := fields[name], str) and text.lstrip().startswith(("{", "[")):
            value = literal(text)
            is_request = isinstance(value, dict) and (_are_messages(value.get("messages")) or "model" in value)
            if name in ("request", "request_body", "choices", "history") or (is_request and name in _REQUESTS):
                fields[name] = value or text
            elif _are_messages(value) or (name in _REPLIES and _api_reply(value)):
                fields[name] = value
    return fields


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0]) and not _is_address(value[0])


def _is_address(value: dict[str, Any]) -> bool:
    """Whether a `from` or a `role` is only metadata, because nothing is said beside it."""
    said = ("content", "value", "text", "tool_calls", "function_call", "arguments", "summary", "output", "parts")
    return not any(field_name(key) in said for key in value)


def _with_request(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """API logs and batch files wrap the request. Its fields join the row's."""
    for name in _REQUESTS:
        if isinstance(fields.get(name), dict):
            inner = _with_request(_fields(fields[name]), where)
            if _first(inner, (*_CHATS, *_PROMPTS)):
                # In a request, these are settings.
                inner = {key: value for key, value in inner.items() if key not in (*_THOUGHTS, "text")}
                return {key: value for key, value in fields.items() if key != name} | inner
            if name.startswith("request") and not holds_rows(fields.keys() - {name}):
                raise InputError(f"{where}: none of the request's fields ({listed(inner)}) is known. Give it messages.")
    return fields


def _has_choices(fields: dict[str, Any]) -> bool:
    choices = fields.get("choices")
    return (
        isinstance(choices, list)
        and bool(choices)
        and isinstance(choices[0], dict)
        and bool(choices[0].keys() & {"message", "finish_reason"})
    )


def _api_reply(value: Any) -> list[Any] | None:
    """The messages in a server's response. Of several choices, the first."""
    if not isinstance(value, dict):
        return None
    if _has_choices(value):
        choice = value["choices"][0]
        if isinstance(message := choice.get("message"), dict):
            return [{"role": "assistant"} | message]
        return [{"role": "assistant", "content": choice["text"]}] if "text" in choice else None
    if _are_messages([value]) or value.keys() & {"content", "tool_calls"}:
        return [{"role": "assistant"} | value]
    if _are_messages(value.get("output")):
        return value["output"]
    inner = (value.get(name) for name in ("body", "message", "response"))
    return next(filter(None, (_api_reply(literal(each) if isinstance(each, str) else each) for each in inner)), None)


def _asked(fields: dict[str, Any], prompt: str, where: str) -> list[Any]:
    """The turns before the reply."""
    history = fields.get("history", [])
    if history and not _are_messages(history):
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(
                f"{where}: history is neither messages nor [prompt, reply] pairs. Write it as one of them."
            )
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    if _are_messages(fields[prompt]):
        return history + fields[prompt]
    return [*history, {"role": "user", "content": _prompt_text(fields, prompt, where)}]


def _prompt_text(fields: dict[str, Any], prompt: str, where: str) -> str:
    text = text_of(fields[prompt], prompt, where)
    for name in _PROMPT_PARTS:
        if name in fields and name != prompt and not (name == "choices" and _has_choices(fields)):
            part = "\n".join(_strings(fields[name]))
            if part and (part not in text or (prompt, name) == ("instruction", "input")):
                text += "\n\n" + part
    return text


def _strings(value: Any) -> Iterator[str]:
    """Options and passages come as lists and objects. Numbers under those names are a request's settings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        members = value if isinstance(value, list) else [value["text"]] if "text" in value else value.values()
        for member in members:
            yield from _strings(member)


def _answered(turns: Any, fields: dict[str, Any], where: str) -> Chat | None:
    """The chat of `turns` and of the reply that the row holds beside them."""
    asked = read_messages(turns, where)
    has_reply = bool(asked) and asked[-1]["role"] == "assistant"
    name = _first(fields, _REPLIES)
    value = fields[name] if name else None
    reply = value if _are_messages(value) else _api_reply(value) or _api_reply({"choices": fields.get("choices")})
    if not reply and name and not has_reply and not _is_failure(value):
        thought = next((fields[key] for key in _THOUGHTS if isinstance(fields.get(key), str)), None)
        reply = [{"role": "assistant", "content": text_of(value, name, where), "reasoning": thought}]
    _require_all_read(fields, where, is_whole=has_reply or bool(reply))
    replied = read_messages(reply or [], where)
    said = [message for message in asked if message["role"] != "system"]
    # Preference sets repeat the prompt in the reply, and some logs repeat the reply in the messages.
    if said and replied[: len(said)] == said:
        replied = replied[len(said) :]
    elif replied[: len(asked)] == asked:
        replied = replied[len(asked) :]
    elif asked[-len(replied) :] == replied:
        replied = []
    return _finished(asked + replied, fields, where)


def _is_failure(response: Any) -> bool:
    body = response.get("body") or response if isinstance(response, dict) else None
    return isinstance(body, dict) and bool(body.get("error"))


def _require_all_read(fields: dict[str, Any], where: str, *, is_whole: bool) -> None:
    """Other fields are metadata, unless they hold messages, or prose beside half an exchange."""
    for name, value in fields.items():
        if name not in _READ and (_holds_messages(value) or (not is_whole and _holds_prose(value))):
            raise InputError(
                f"{where}: the field {name!a:.40} would be left unread (the row has {listed(fields)}). "
                f"Remove it, or name the fields {KNOWN_FIELDS}."
            )


def _holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        return _are_messages([value]) or _has_choices(value) or any(map(_holds_messages, value.values()))
    return isinstance(value, list) and any(map(_holds_messages, value))


def _holds_prose(value: Any) -> bool:
    return any(text.count(" ") >= 4 or text.endswith((".", "!", "?", "。")) for text in _strings(value))


def _chat(turns: Any, fields: dict[str, Any], where: str) -> Chat | None:
    return _finished(read_messages(turns, where), fields, where)


def _finished(messages: list[Message], fields: dict[str, Any], where: str) -> Chat | None:
    if not any(message["content"].strip() or len(message) > 2 for message in messages):
        return None
    if (name := _first(fields, _SYSTEMS)) and (prompt := text_of(fields[name], name, where)) != messages[0]["content"]:
        messages.insert(0, {"role": "system", "content": prompt})
    return Chat(messages, read_tools(fields.get("tools") or fields.get("functions"), messages, where))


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


def check_ids(row: Tokens, vocab_size: int) -> None:
    outside = row.ids[(row.ids < 0) | (row.ids >= vocab_size)]
    if len(outside):
        raise InputError(
            f"{row.where}: token id {outside[0]} is outside the model's vocabulary (0 to {vocab_size - 1}). "
            "Tokenize with this model's tokenizer, or give the text."
        )
