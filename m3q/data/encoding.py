"""Rows to token ids. The tokenizer is loaded when the first row needs it."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from m3q.data.chat import ChatTemplate, plain_text
from m3q.data.rows import Chat, Row, Tokens
from m3q.errors import InputError


class Encoder:
    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int, counts: Counter[str]) -> None:
        self._load_tokenizer = load_tokenizer
        self._vocab_size = vocab_size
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

    def encode(self, row: Row) -> np.ndarray:
        if isinstance(row, Tokens):
            return row.ids
        if isinstance(row, Chat):
            templated = self.template.render(row)
            self._counts["templated" if templated else "plain"] += 1
            text, opens = templated or plain_text(row), not templated
        else:
            text, opens = row.text, not row.running
        # JSON can hold half a surrogate pair, which tokenizers refuse.
        text = text.encode(errors="replace").decode()
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if opens and ids[:1] != self._opening:
            ids = self._opening + ids
        if ids and max(ids) >= self._vocab_size:
            raise InputError(
                f"the tokenizer gives token id {max(ids)}, but the vocabulary has {self._vocab_size}. "
                "Put the model's own tokenizer files beside its weights."
            )
        return np.array(ids, dtype=np.int64)

    def separator(self, row: Row, ids: np.ndarray) -> np.ndarray:
        """What ends a document. Token ids are taken as they are, so that they need no tokenizer."""
        eos = None if isinstance(row, Tokens) else self._tokenizer.eos_token_id
        # Templates end in EOS, or in EOS and a newline.
        return np.array([] if eos is None or eos in ids[-2:] else [eos], dtype=np.int64)


def check_ids(row: Tokens, vocab_size: int) -> None:
    outside = row.ids[(row.ids < 0) | (row.ids >= vocab_size)]
    if len(outside):
        raise InputError(
            f"{row.where}: token id {outside[0]} is outside the model's vocabulary (0 to {vocab_size - 1}). "
            "Tokenize with this model's tokenizer, or give the text."
        )
