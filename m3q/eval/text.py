"""The text that `kl` and `needle` read: the user's, or one that needs no network.

The default is model-written prose (held_out.txt) and four modules of Python's own. Calibration's default has neither.
"""

import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from m3q.data.encoding import Encoder, check_ids
from m3q.data.rows import Row, Text, Tokens
from m3q.data.sources import first_rows
from m3q.errors import InputError

HELD_OUT_MODULES = ("textwrap", "heapq", "fractions", "argparse")


def text_windows(
    path: Path | None,
    tokenizer: Any,
    count: int,
    length: int,
    vocab_size: int,
    calibrations: Sequence[Mapping[str, Any]],
) -> list[list[int]]:
    """Up to `count` windows, or one shorter one. `calibrations` are those of the candidates' manifests."""
    tokens = text_tokens(path, tokenizer, count * length, vocab_size)
    length = min(length, len(tokens))
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]


def text_tokens(path: Path | None, tokenizer: Any, count: int, vocab_size: int = 2**31) -> list[int]:
    """The first `count`, or as many as there are. The path may be a dataset's id."""
    encoder, tokens = Encoder(lambda: tokenizer, vocab_size, Counter()), list[int]()
    for row in filter(None, first_rows(str(path), count) if path else _default_rows()):
        if isinstance(row, Tokens):
            check_ids(row, vocab_size)
        ids = encoder.encode(row)
        tokens += ids.tolist() + ([] if isinstance(row, Text) and row.running else encoder.separator(row, ids).tolist())
        if len(tokens) >= count:
            break
    if len(tokens) < 2:
        raise InputError(f"{path} holds no text. Give another --text, or leave it out for the default.")
    return tokens[:count]


def _default_rows() -> Iterator[Row]:
    yield Text((files(__package__) / "held_out.txt").read_text(encoding="utf-8"), running=True)
    for module in HELD_OUT_MODULES:
        if (path := Path(sysconfig.get_path("stdlib")) / f"{module}.py").is_file():
            yield Text(path.read_text(encoding="utf-8"), running=True)
