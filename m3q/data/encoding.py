"""Rows to token ids, each with the role of its turn. The tokenizer is loaded when the first row needs it."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from m3q.data.chat import ChatTemplate, plain_text
from m3q.data.rows import Chat, Row, Text, Tokens
from m3q.errors import InputError

ROLES = ("text", "system", "user", "assistant", "tool")
# Text is measured before it is tokenized. Few texts need more characters for a token than this.
CHARS_PER_TOKEN = 10


class Turn(NamedTuple):
    role: str
    ids: np.ndarray


def labelled(turns: list[Turn]) -> np.ndarray:
    """[tokens, 2]: each id, and the index of its role in ROLES."""
    ids = np.concatenate([np.empty(0, np.int64), *(turn.ids for turn in turns)])
    roles = np.array([ROLES.index(turn.role) for turn in turns], np.int64)
    return np.stack([ids, roles.repeat([len(turn.ids) for turn in turns])], axis=1)


class Encoder:
    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int, counts: Counter[str]) -> None:
        self._load_tokenizer = load_tokenizer
        self.vocab_size = vocab_size
        self._counts = counts

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load_tokenizer()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _opening(self) -> list[int]:
        """The BOS token, for a model whose tokenizer starts every text with it."""
        bos = self._tokenizer.bos_token_id
        return [bos] if self._tokenizer("a")["input_ids"][:1] == [bos] else []

    def encode(self, row: Text | Tokens) -> np.ndarray:
        if isinstance(row, Tokens):
            return row.ids
        ids = self._tokenized(row.text)["input_ids"]
        return np.array(ids if row.running else self._opened(ids), dtype=np.int64)

    def turns(self, chat: Chat) -> list[Turn]:
        """The chat's turns, with the template's preamble and the system prompt as the first."""
        templated = self.template.render(chat)
        self._counts["templated" if templated else "plain"] += 1
        text, starts = templated or plain_text(chat)
        encoded = self._tokenized(text, return_offsets_mapping=True)
        ids = np.array(encoded["input_ids"] if templated else self._opened(encoded["input_ids"]), dtype=np.int64)
        cuts = np.searchsorted([start for start, _ in encoded["offset_mapping"]], starts)
        cuts[cuts > 0] += len(ids) - len(encoded["input_ids"])
        roles = ["system", *(message["role"] for message in chat.messages)]
        turns = list(map(Turn, roles, np.split(ids, cuts)))
        if chat.start is not None:
            turns = turns[chat.start + 1 :]
        elif roles[1] == "system":
            turns[:2] = [Turn("system", np.concatenate([turns[0].ids, turns[1].ids]))]
        return [turn for turn in turns if len(turn.ids)]

    def separator(self, row: Row, ids: np.ndarray) -> np.ndarray:
        """What ends a document. Token ids are taken as they are, so that they need no tokenizer."""
        eos = None if isinstance(row, Tokens) else self._tokenizer.eos_token_id
        # Templates end in EOS, or in EOS and a newline.
        return np.array([] if eos is None or eos in ids[-2:] else [eos], dtype=np.int64)

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._opening else self._opening + ids

    def _tokenized(self, text: str, **options: Any) -> Any:
        # JSON can hold half a surrogate pair, which tokenizers refuse.
        text = text.encode(errors="replace").decode()
        encoded = self._tokenizer(text, add_special_tokens=False, verbose=False, **options)
        if (highest := max(encoded["input_ids"], default=0)) >= self.vocab_size:
            raise InputError(
                f"the tokenizer gives token id {highest}, but the vocabulary has {self.vocab_size}. "
                "Put the model's own tokenizer files beside its weights."
            )
        return encoded
