"""Which part of each conversation goes into the windows.

Logs repeat a long system prompt in every row, and the whole history in every request. `ChatTrimmer` removes those
repeats from messages as they are read. `TurnSelector` then fits a tokenized conversation to its share of the tokens.
Both see a conversation as exchanges: some context, and then the assistant's reply.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import xxhash

from m3q.data.encoding import Turn
from m3q.data.messages import Message
from m3q.data.overlap import SPAN, span_hashes
from m3q.data.rows import Chat

# A repeat this short is part of the format, and stays.
_SHORT_CHARS, _SHORT_TOKENS = 256, 64
_REMEMBERED_PROMPTS, _REMEMBERED_TURNS = 16, 1 << 16
# In a conversation that must be cut, context gets at most this many tokens for each of the reply.
_CONTEXT_PER_REPLY = 2
# What stays at each end of a turn, for its header and its EOS.
_EDGE_TOKENS = 12


def message_chars(message: Message) -> int:
    return sum(len(str(value)) for value in message.values())


def reply_chars(chat: Chat) -> int:
    """The size of the assistant's turns, or of the last message where it has none."""
    replies = [message for message in chat.messages if message["role"] == "assistant"]
    return sum(map(message_chars, replies or chat.messages[-1:]))


class ChatTrimmer:
    """Drops what an earlier chat of the source already had."""

    def __init__(self) -> None:
        self._prompts: deque[str] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._prefixes: set[int] = set()

    def without_repeats(self, chat: Chat) -> Chat:
        roles = [message["role"] for message in chat.messages]
        first = next((index for index, role in enumerate(roles) if role != "system"), 0)
        prompt = "".join(message["content"] for message in chat.messages[:first]) + str(chat.tools or "")
        has_old_prompt = len(prompt) > _SHORT_CHARS and self._is_old(prompt)

        if len(self._prefixes) > _REMEMBERED_TURNS:
            self._prefixes.clear()
        # The last reply stays in any case, so that no row is left with nothing.
        last = max((index for index, role in enumerate(roles) if role == "assistant"), default=len(roles) - 1)
        prefix, start = xxhash.xxh3_64(), first
        for index, message in enumerate(chat.messages[first:], first):
            # Clients often send a turn back without its reasoning.
            prefix.update(ascii([message["role"], message["content"].strip(), message.get("tool_calls")]).encode())
            if prefix.intdigest() in self._prefixes and start == index < last:
                start += 1
            self._prefixes.add(prefix.intdigest())
        if sum(map(message_chars, chat.messages[first:start])) > _SHORT_CHARS:
            return _starting_at(chat, start)
        return _starting_at(chat, first) if has_old_prompt else chat

    def _is_old(self, prompt: str) -> bool:
        """Prompts often differ in a date or a folder's name, so most of five stretches must match, and not all."""
        stretches = [prompt[start : start + 48] for start in range(0, len(prompt) - 48, len(prompt) // 5)]
        if any(sum(stretch in old for stretch in stretches) >= 3 for old in self._prompts):
            return True
        self._prompts.append(prompt[:1_000_000])
        return False


def _starting_at(chat: Chat, start: int) -> Chat:
    """Drop the system prompt, the tools and the messages before `start`."""
    role = chat.messages[start]["role"]
    lead: list[Message] = [] if role == "user" else [{"role": "user", "content": "."}]
    if role == "tool":
        call = {"type": "function", "function": {"name": "tool", "arguments": {}}}
        lead.append({"role": "assistant", "content": "", "tool_calls": [call]})
    return Chat(lead + chat.messages[start:], start=len(lead))


def shortened(chat: Chat, chars: int) -> Chat:
    """The chat, or a run of its exchanges of about `chars` characters. This bounds memory and the tokenizer's work."""
    if sum(map(message_chars, chat.messages)) + len(str(chat.tools)) <= chars:
        return chat
    messages = [
        message | {key: _clipped(value, chars) for key, value in message.items() if key != "role"}
        for message in chat.messages
    ]
    sizes = accumulate(len(str(tool)) for tool in chat.tools)
    tools = [_clipped(tool, chars) for tool, size in zip(chat.tools, [0, *sizes], strict=False) if size < chars]
    chat, skipped = replace(chat, messages=messages, tools=tools), chat.start or 0
    exchanges = _exchanges([message["role"] for message in messages[skipped:]])
    # The context may yet be cut, so only the replies are sure to fill the row's share.
    weights = [
        sum(message_chars(m) // (1 if m["role"] == "assistant" else 4) for m in messages[skipped:][exchange])
        for exchange in exchanges
    ]
    run = exchanges[_run(weights, chars, ascii(messages[-1]).encode())]
    chat = replace(chat, messages=messages[: skipped + run[-1].stop])
    return _starting_at(chat, skipped + run[0].start) if run[0].start else chat


def _clipped(value: Any, chars: int) -> Any:
    """Cut the middle out of any long text."""
    if isinstance(value, str):
        return value if len(value) <= chars else value[: chars // 2] + value[-chars // 2 :]
    if len(str(value)) <= chars + _SHORT_CHARS:
        return value
    if isinstance(value, dict):
        return {key: _clipped(item, chars) for key, item in list(value.items())[:chars]}
    return [_clipped(item, chars) for item in value[:chars]] if isinstance(value, list) else value


def _exchanges(roles: Sequence[str]) -> list[slice]:
    """Split a chat into exchanges. Each ends with a reply, but for the last one of a chat that ends without."""
    ends = [index for index, role in enumerate(roles[:-1], 1) if role == "assistant"]
    return [slice(*bounds) for bounds in pairwise([0, *ends, len(roles)])]


def _run(sizes: Sequence[int], budget: int, seed: bytes) -> slice:
    """Neighbours that together reach `budget`. Where they start is random, by `seed`."""
    totals = np.cumsum([0, *sizes])
    starts = min(int(np.searchsorted(totals, totals[-1] - budget)) + 1, len(sizes))
    start = xxhash.xxh3_64_intdigest(seed + totals.tobytes()) % starts
    return slice(start, max(start + 1, int(np.searchsorted(totals, totals[start] + budget))))


class TurnSelector:
    """Chooses the tokens that each conversation of one source gives to windows of `length`."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._prompts: set[int] = set()
        self._spans: set[int] = set()

    def select(self, turns: list[Turn], limit: int) -> list[Turn]:
        """The whole conversation if it is new and within `limit` tokens."""
        replies = sum(len(turn.ids) for turn in turns if turn.role == "assistant")
        if turns[1:] and turns[0].role == "system" and len(turns[0].ids) > min(_SHORT_TOKENS, self._length // 4):
            prompt = xxhash.xxh3_64_intdigest(turns[0].ids.tobytes())
            if prompt in self._prompts:
                turns = turns[1:]
            elif len(turns[0].ids) > self._length:  # it would be whole windows with no conversation in them
                turns = _shared(turns[:1], self._length // 2) + turns[1:]
            self._prompts.add(prompt)
        turns = [turn if turn.role == "assistant" else self._without_old_spans(turn, replies) for turn in turns]
        if _size(turns) <= limit:
            return turns

        exchanges = [self._fitted(turns[exchange], limit) for exchange in _exchanges([turn.role for turn in turns])]
        first, *others = exchanges[_run([_size(exchange) for exchange in exchanges], limit, turns[-1].ids.tobytes())]
        for exchange in others:
            room = limit - _size(first)
            if _size(exchange) <= room or room >= limit // 4:
                first = first + (exchange if _size(exchange) <= room else self._fitted(exchange, room))
        return first

    def _without_old_spans(self, turn: Turn, replies: int) -> Turn:
        """Drop what earlier turns had, such as one document before each question, if it outweighs the replies."""
        hashes = span_hashes(turn.ids)
        places = np.flatnonzero(hashes % 8 == 0)  # spans overlap, so a few cover the text
        keys, is_old = hashes[places].tolist(), np.zeros(len(turn.ids), bool)
        for place, key in zip(places.tolist(), keys, strict=True):
            if key in self._spans:
                is_old[place : place + SPAN] = True
        self._spans.update(keys)
        is_old[:_EDGE_TOKENS] = is_old[-_EDGE_TOKENS:] = False
        return Turn(turn.role, turn.ids[~is_old]) if is_old.sum() > max(replies, 2 * _SHORT_TOKENS) else turn

    def _fitted(self, exchange: list[Turn], limit: int) -> list[Turn]:
        """The exchange within `limit` tokens, of which the reply may take two thirds or what the context leaves."""
        if exchange[-1].role != "assistant":
            return _shared(exchange, limit)
        context, reply = exchange[:-1], len(exchange[-1].ids)
        fair = max(_CONTEXT_PER_REPLY * reply, self._length // 8, 2 * _EDGE_TOKENS)
        context = _shared(context, min(fair, max(limit - reply, limit // 3)))
        return context + _shared(exchange[-1:], limit - _size(context))


def _size(turns: Sequence[Turn]) -> int:
    return sum(len(turn.ids) for turn in turns)


def _shared(turns: list[Turn], budget: int) -> list[Turn]:
    """Short turns stay whole, and the long ones share what is left. Each keeps its start and its end."""
    fitted = list(turns)
    for done, index in enumerate(sorted(range(len(turns)), key=lambda index: len(turns[index].ids))):
        role, ids = turns[index]
        if len(ids) > (share := budget // (len(turns) - done)):
            fitted[index] = Turn(role, np.concatenate([ids[: share // 2], ids[len(ids) - (share + 1) // 2 :]]))
        budget -= len(fitted[index].ids)
    return fitted
