"""The text that `kl` and `needle` read: the user's, or one that needs no network.

The default is the model-written files in held_out/ and four modules of Python's own. Calibration's default has none.
"""

import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from m3q.data import corpus, load_calibration, overlap
from m3q.data.encoding import CHARS_PER_TOKEN, ROLES, Encoder, Turn, labelled
from m3q.data.excerpts import ChatTrimmer, TurnSelector, shortened
from m3q.data.hub import Dataset
from m3q.data.load import locate, read_source
from m3q.data.rows import Chat, Row, Text, Tokens, check_ids, parse_row
from m3q.data.windows import row_chars
from m3q.errors import InputError
from m3q.eval.names import distinct_names

# Cards give the text of a KL by this name alone, so it must change when the text does.
DEFAULT_NAME = "the built-in text, version 2"
_KINDS = ("prose", "chats", "tools", "languages", "code")
_WHOLE_CHAT = 1 << 20
HELD_OUT_MODULES = ("textwrap", "heapq", "fractions", "argparse")
# A text is refused for this share of rows in common with the calibration data, or of scored tokens.
_SHARED_ROWS, _SHARED_TOKENS = 0.1, 0.25
_COMPARED_CHARS = 16_000_000
_MOST_REPLAYED_TOKENS = 1 << 22


@dataclass(frozen=True)
class ScoredText:
    """The windows that `kl` runs, and what each of their tokens is part of."""

    name: str
    windows: list[list[int]]
    roles: np.ndarray  # of each token, as an index of ROLES
    sources: np.ndarray  # of each token, by name

    @classmethod
    def of(cls, name: str, windows: Sequence[np.ndarray], sources: np.ndarray) -> "ScoredText":
        return cls(name, [window[:, 0].tolist() for window in windows], np.concatenate(windows)[:, 1], sources)

    @property
    def lengths(self) -> list[int]:
        return [len(window) for window in self.windows]

    @cached_property
    def has_successor(self) -> np.ndarray:
        """Marks all tokens but the last of each window."""
        return ~np.isin(np.arange(len(self.roles)), np.cumsum(self.lengths) - 1)

    @cached_property
    def predicts_assistant(self) -> np.ndarray:
        """Marks the places at which the next token is one that the assistant writes."""
        return (np.roll(self.roles, -1) == ROLES.index("assistant")) & self.has_successor

    @cached_property
    def by_source(self) -> dict[str, np.ndarray]:
        """Marks each source's tokens. It is empty if there is only one."""
        names = dict.fromkeys(self.sources.tolist())
        return {name: self.sources == name for name in names} if len(names) > 1 else {}


class _Frame(NamedTuple):
    """The tokens that a template puts around every reply. Of these, a model writes only the first of the ending."""

    header: list[int]
    ending: list[int]

    @classmethod
    def of(cls, encoder: Encoder) -> "_Frame":
        """Find what two unlike replies have in common."""
        replies = {"content": "1"}, {"content": "Yes", "reasoning_content": "Easy"}
        chats = (Chat([{"role": "user", "content": "Go."}, {"role": "assistant", **reply}]) for reply in replies)
        one, other = (encoder.turns(chat)[-1].ids.tolist() for chat in chats)
        return cls(_common_start(one, other), _common_start(one[::-1], other[::-1])[::-1])

    def split(self, turn: Turn) -> list[Turn]:
        """Give the frame of an assistant's turn the role `system`, which the template's preamble has too."""
        if turn.role != "assistant":
            return [turn]
        ids = turn.ids.tolist()
        start, has_ending = len(_common_start(ids, self.header)), self.ending == ids[-len(self.ending) :]
        end = max(len(ids) - has_ending * (len(self.ending) - 1), start)
        parts = map(Turn, ("system", "assistant", "system"), np.split(turn.ids, [start, end]))
        return [part for part in parts if len(part.ids)]


def _common_start(one: Sequence[int], other: Sequence[int]) -> list[int]:
    return [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def users_text(paths: Sequence[Path], windows: Sequence[Sequence[np.ndarray]]) -> ScoredText:
    """Join the `text_windows` of several sources."""
    is_local = [path.exists() or path.is_absolute() for path in paths]
    names = distinct_names(
        [str(path.absolute() if local else path) for path, local in zip(paths, is_local, strict=True)]
    )
    sources = np.repeat(names, [sum(map(len, own)) for own in windows])
    return ScoredText.of(", ".join(names), [window for own in windows for window in own], sources)


def default_text(tokenizer: Any, count: int, length: int, vocab_size: int, *, is_balanced: bool) -> ScoredText:
    """Up to `count` windows, in which the kinds of text take turns, a window's length at a time.

    There is far more code than anything else. If `is_balanced`, it gets no more tokens than the longest other kind.
    """
    encoder, streams = Encoder(lambda: tokenizer, vocab_size, Counter()), dict[str, np.ndarray]()
    for kind in _KINDS:
        sizes = [len(stream) for stream in streams.values()]
        if (taken := sum(min(size, length) for size in sizes)) >= count * length:
            break
        most = max(*sizes, length) if kind == "code" and is_balanced else count * length - taken
        streams[kind] = _read(default_rows(kind), encoder, most, length, _WHOLE_CHAT)[0]
    turns = [
        (kind, stream[start : start + length])
        for start in range(0, max(map(len, streams.values())), length)
        for kind, stream in streams.items()
    ]
    windows = _cut(np.concatenate([tokens for _, tokens in turns])[: count * length], length)
    sources = np.repeat([kind for kind, _ in turns], [len(tokens) for _, tokens in turns])
    return ScoredText.of(DEFAULT_NAME, windows, sources[: sum(map(len, windows))])


def default_rows(kind: str) -> Iterator[Row | None]:
    if kind == "code":
        paths = (Path(sysconfig.get_path("stdlib")) / f"{module}.py" for module in HELD_OUT_MODULES)
        return (Text(path.read_text(encoding="utf-8"), running=True) for path in paths if path.is_file())
    text = (files(__package__) / "held_out" / f"{kind}.txt").read_text(encoding="utf-8")
    if kind == "prose":
        return iter([Text(text, running=True)])
    return (parse_row(record, DEFAULT_NAME) for record in corpus.documents(text))


def text_windows(
    path: Path,
    tokenizer: Any,
    count: int,
    length: int,
    vocab_size: int,
    calibrations: Sequence[Mapping[str, Any]],
) -> list[np.ndarray]:
    """Up to `count` windows of ids and roles, or one shorter one. `calibrations` are from the candidates' manifests."""
    tokens = _tokens(path, tokenizer, count * length, length, vocab_size)
    if any(_was_calibrated_on(path, tokens, tokenizer, vocab_size, each) for each in calibrations):
        raise InputError(
            f"--text {path.name} is, or overlaps, the data that the checkpoint was calibrated on, so its KL would "
            "be too good. Give held-out text, or leave out --text for the default."
        )
    return _cut(tokens, length)


def text_tokens(path: Path | None, tokenizer: Any, count: int, vocab_size: int = 2**31) -> list[int]:
    """The first `count`, or as many as there are. The path may be a dataset's id, or None for prose and code."""
    return _tokens(path, tokenizer, count, count, vocab_size)[:, 0].tolist()


def _cut(tokens: np.ndarray, length: int) -> list[np.ndarray]:
    return [tokens[start : start + length] for start in range(0, max(len(tokens) - length, 0) + 1, length)]


def _tokens(path: Path | None, tokenizer: Any, count: int, length: int, vocab_size: int) -> np.ndarray:
    """Ids and roles, from the rows in order. A chat gives up to a window, or more where there are too few."""
    encoder, limit = Encoder(lambda: tokenizer, vocab_size, Counter()), length
    while True:
        rows = read_source(locate(str(path))) if path else chain(default_rows("prose"), default_rows("code"))
        tokens, chats = _read(rows, encoder, count, length, limit)
        if len(tokens) >= count or not chats or limit >= count:
            break
        limit = min(max(2 * limit, count // chats), count)
    if len(tokens) < 2:
        raise InputError(f"{path} holds no text. Give another --text, or leave it out for the default.")
    return tokens


def _read(rows: Iterable[Row | None], encoder: Encoder, count: int, length: int, limit: int) -> tuple[np.ndarray, int]:
    """Up to `count` ids and roles, with at most `limit` from a chat; and how many chats gave them."""
    trimmer, selector = ChatTrimmer(), TurnSelector(length)
    turns, total, chats, frame = list[Turn](), 0, 0, cache(lambda: _Frame.of(encoder))
    for row in filter(None, rows):
        if isinstance(row, Chat):
            chat = shortened(trimmer.without_repeats(row), limit * CHARS_PER_TOKEN)
            found = [part for turn in selector.select(encoder.turns(chat), limit) for part in frame().split(turn)]
            chats += 1
        else:
            if isinstance(row, Tokens):
                check_ids(row, encoder.vocab_size)
            found = [Turn("text", _first_ids(row, encoder, count - total))]
        if found and not (isinstance(row, Text) and row.running):
            found.append(Turn(found[-1].role, encoder.separator(row, labelled(found)[:, 0])))
        turns += found
        if (total := total + sum(len(turn.ids) for turn in found)) >= count:
            break
    return labelled(turns)[:count], chats


def _first_ids(row: Text | Tokens, encoder: Encoder, count: int) -> np.ndarray:
    """At least `count` of the row's ids, or all. A tokenizer takes 200 bytes a character, so it gets only a part."""
    enough = count + 1024  # the tokens just before a cut may differ
    chars = 4 * enough
    while isinstance(row, Text) and chars < len(row.text) and not row.running:
        if len(ids := encoder.encode(Text(row.text[:chars]))) >= enough:
            return ids
        chars *= 2
    return encoder.encode(row)


def _was_calibrated_on(
    path: Path, tokens: np.ndarray, tokenizer: Any, vocab_size: int, calibration: Mapping[str, Any]
) -> bool:
    place, fingerprint = locate(str(path)), calibration.get("fingerprint")
    if isinstance(place, Dataset) and _without_default_split(str(place)) in map(
        _without_default_split, calibration["sources"]
    ):
        return True
    if not isinstance(fingerprint, dict):
        return isinstance(place, Path) and _gives_same_windows(place, tokenizer, vocab_size, calibration)
    # System prompts and examples are shared with held-out chats, so only spans that end in a reply count.
    is_own = np.isin(tokens[overlap.SPAN - 1 :, 1], [ROLES.index("text"), ROLES.index("assistant")])
    if overlap.shared(fingerprint.get("tokens"), [overlap.span_hashes(tokens[:, 0])[is_own]]) >= _SHARED_TOKENS:
        return True
    if isinstance(place, Path) and overlap.opening(read_source(place)) in str(fingerprint.get("openings")):
        return True
    chars = _COMPARED_CHARS if isinstance(place, Path) else 2 * len(tokens) * CHARS_PER_TOKEN
    return (
        overlap.shared(fingerprint.get("rows"), overlap.row_hashes(_first(read_source(place), chars))) >= _SHARED_ROWS
    )


def _without_default_split(name: str) -> str:
    return name.removesuffix(":train").rstrip(":")


def _first(rows: Iterable[Row | None], chars: int) -> Iterator[Row]:
    for row in filter(None, rows):
        yield row
        if (chars := chars - row_chars(row)) <= 0:
            return


def _gives_same_windows(path: Path, tokenizer: Any, vocab_size: int, calibration: Mapping[str, Any]) -> bool:
    """Whether the text was calibrated on, judged for an old manifest by a source's name and rows, or the digest."""
    samples, seq_len, counts = calibration["samples"], calibration["seq_len"], calibration.get("counts")
    if not 0 < samples * seq_len <= _MOST_REPLAYED_TOKENS:
        return False
    with suppress(InputError):  # it is too short to have been the data
        again = load_calibration(
            [str(path.absolute())],
            load_tokenizer=lambda: tokenizer,
            vocab_size=vocab_size,
            samples=samples,
            seq_len=seq_len,
            default_samples=samples,
            default_seq_len=seq_len,
            seed=0,
            say=lambda _: None,
        )
        has_its_rows = isinstance(counts, dict) and again.counts["rows"] == counts.get("rows")
        is_named = path.name in calibration["sources"] and (has_its_rows or len(calibration["sources"]) > 1)
        return is_named or again.digest == calibration.get("digest")
    return False
