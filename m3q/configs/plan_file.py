"""A plan file as a user may have edited it: a budget, and any bit widths that are not left to the solver."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyjson5

from m3q.configs.budget import SERVING_FIELDS, Budget, Cache, Mix, ServingBudget
from m3q.configs.plan import (
    AUTO,
    BIT_WIDTHS,
    DEFAULT_FORMAT,
    DENSE_BIT_WIDTHS,
    EMBEDDING,
    EMBEDDING_BIT_WIDTHS,
    FORMAT_KEY,
    FUSED_GROUPS,
    GROUP_SIZES,
    HEAD,
    PLAN_FORMAT,
    DenseKey,
    LayerWidths,
    choices_text,
)
from m3q.configs.settings import settings_of
from m3q.configs.stored import MAX_NESTING, require_fetched, require_small, too_deep
from m3q.errors import InputError

MAX_PLAN_BYTES = 4_000_000  # with every width of M2, a plan is 0.1 MB
MAX_PINS = 50_000  # M2 has 31,744 widths to pin
_EXPERT_ROLES = {"experts": LayerWidths._fields, "gate_up": ("gate_up",), "down": ("down",)}
_LONGEST_NUMBER = 100  # characters. Python refuses to print a number of thousands.
_KEYS = (
    "format",
    "version",
    FORMAT_KEY,
    "bits",
    "size",
    "group_size",
    "dense_bits",
    "mix",
    "pins",
    "layers",
    "serving",
)
_RUN = re.compile(r"\s*(\d{1,6})(?:\.0)?\s*(?:(?:-|–|\.\.)\s*(\d{1,6})\s*)?")
# The tokens of valid JSON5 that show which keys an object has: strings, comments, braces, colons and bare words.
_TOKEN = re.compile(
    r"""
    "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
    | //[^\n\r\u2028\u2029]* | /\*.*?\*/
    | [{}:] | [^\s\ufeff{}\[\],:"'/]+
    """,
    re.DOTALL | re.VERBOSE,
)
Number = TypeVar("Number", bound=float)


@dataclass(frozen=True)
class Extent:
    """What a plan may name in a model."""

    moe_layers: Sequence[int]
    experts: int
    dense_layers: dict[str, Sequence[int]]  # by role
    tied_head: bool = False


class _Pin(NamedTuple):
    """Sets of numbers are bit masks, so that a pin costs no more for covering every expert."""

    part: str  # of the experts; or a fused group, the head or the embedding
    layers: int  # 1 for the head and the embedding
    experts: int  # 1 for all but the experts
    bits: float


@dataclass
class PlanFile:
    format: str | None = None  # of the experts
    bits: float | None = None
    size: int | None = None
    group_size: int | None = None
    dense_bits: int | str | None = None
    pinned: dict[tuple[int, str, int], float] = field(default_factory=dict)  # by layer, part and expert
    dense_pins: dict[DenseKey, int] = field(default_factory=dict)
    mix: Mix | None = None
    serving: ServingBudget | None = None
    written_pins: list[Any] = field(default_factory=list)
    written_layers: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        path: Path,
        extent: Extent,
        formats: Mapping[str, Sequence[float]] | None = None,
        default: str = DEFAULT_FORMAT,
    ) -> "PlanFile":
        """`formats` has the bit widths of each format that the file may name. If it names none, it is in `default`."""
        content, plan, formats = _read(path), cls(), formats or {DEFAULT_FORMAT: BIT_WIDTHS}
        plan.format = _name(content, FORMAT_KEY, list(formats), path)
        bit_widths = formats[plan.format or default]
        plan.bits = _mean(content.get("bits"), bit_widths, f"{path}: bits")
        if (size := content.get("size")) is not None:
            plan.size = _size(size, f"{path}: size")
        if (group_size := content.get("group_size")) is not None:
            plan.group_size = _choice(group_size, GROUP_SIZES, f"{path}: group_size")
        if (bits := content.get("dense_bits")) is not None:
            plan.dense_bits = _named(bits, [AUTO]) or _choice(bits, DENSE_BIT_WIDTHS, f"{path}: dense_bits", AUTO)
        if mix := _name(content, "mix", list(Mix), path):
            plan.mix = Mix(mix)
        if content.get("serving"):
            plan.serving = _serving(content["serving"], f"{path}: serving")
        plan.written_layers, plan.written_pins = content.get("layers") or {}, content.get("pins") or []
        if not isinstance(plan.written_layers, dict) or not isinstance(plan.written_pins, list):
            raise InputError(f'{path} needs an object for "layers" and a list for "pins".')
        if len(plan.written_layers) + len(plan.written_pins) > MAX_PINS:
            raise InputError(
                f'{path} has more than the limit of {MAX_PINS:,} pins. Join them in ranges, such as "3-9".'
            )
        reader, pins = _PinReader(extent, bit_widths), list[_Pin]()
        for key, entry in plan.written_layers.items():
            pins += reader.of_layers(key, entry, str(path))
        for number, pin in enumerate(plan.written_pins, 1):
            pins += reader.of_pin(pin, f"{path}: pin {number}")
        plan._apply(pins, extent)
        return plan

    def _apply(self, pins: Sequence[_Pin], extent: Extent) -> None:
        """Set the pinned bit widths, from the last pin back, so that each is set once."""
        layers = dict.fromkeys(LayerWidths._fields, extent.moe_layers) | {HEAD: [0], EMBEDDING: [0]}
        layers |= {group: numbers for role, numbers in extent.dense_layers.items() for group in FUSED_GROUPS[role]}
        taken = {part: dict.fromkeys(numbers, 0) for part, numbers in layers.items()}
        for pin in reversed(pins):
            for layer, experts in taken[pin.part].items():
                if pin.layers >> layer & 1 and (new := pin.experts & ~experts):
                    taken[pin.part][layer] |= new
                    if pin.part not in LayerWidths._fields:
                        self.dense_pins[pin.part, None if pin.part in (HEAD, EMBEDDING) else layer] = int(pin.bits)
                    else:
                        self.pinned |= {(layer, pin.part, expert): pin.bits for expert in _members(new)}


class _PinReader:
    """Checks the entries of "layers" and "pins" against a model."""

    def __init__(self, extent: Extent, bit_widths: Sequence[float]) -> None:
        self.bit_widths = bit_widths
        self.count, self.experts = extent.experts, _mask(range(extent.experts))
        self.moe_layers = _mask(extent.moe_layers)
        self.tied_head = extent.tied_head
        self.dense_layers = {
            name: _mask(layers)
            for role, layers in extent.dense_layers.items()
            for name in (role, *FUSED_GROUPS[role])
            if layers
        }

    def of_layers(self, key: str, entry: Any, path: str) -> Iterator[_Pin]:
        layers, where = _numbers(key, self.moe_layers, f"{path}: layers"), f"{path}: layer {key:.40}"
        entry = entry if isinstance(entry, dict) else dict.fromkeys(LayerWidths._fields, entry)
        for part, given in _fields(entry, LayerWidths._fields, where).items():
            if not isinstance(given, list):
                yield _Pin(part, layers, self.experts, _choice(given, self.bit_widths, f"{where}, {part}"))
                continue
            if len(given) != self.count:
                raise InputError(f"{where}, {part} has {len(given)} widths. Give {self.count}, or one number for all.")
            bit_widths = [_choice(width, self.bit_widths, f"{where}, {part}") for width in given]
            for bits in set(bit_widths):
                yield _Pin(part, layers, _mask(n for n, width in enumerate(bit_widths) if width == bits), bits)

    def of_pin(self, written: Any, where: str) -> list[_Pin]:
        pin = _fields(written, ("role", "layers", "experts", "bits"), where)
        role = _named(pin.get("role", "experts"), (*_EXPERT_ROLES, *self.dense_layers, HEAD, EMBEDDING)) or ""
        if role in _EXPERT_ROLES:
            layers = _numbers(pin.get("layers"), self.moe_layers, f"{where}, layers")
            experts = _numbers(pin.get("experts"), self.experts, f"{where}, experts")
            bits = _choice(pin.get("bits"), self.bit_widths, f"{where}, bits")
            return [_Pin(part, layers, experts, bits) for part in _EXPERT_ROLES[role]]
        if role in self.dense_layers and "experts" not in pin:
            layers = _numbers(pin.get("layers"), self.dense_layers[role], f"{where}, layers")
            bits = _choice(pin.get("bits"), DENSE_BIT_WIDTHS, f"{where}, bits")
            return [_Pin(group, layers, 1, bits) for group in FUSED_GROUPS.get(role, [role])]
        if role in (HEAD, EMBEDDING) and not pin.keys() & {"layers", "experts"}:
            if role == HEAD and self.tied_head:
                role, where = EMBEDDING, f"{where} (this model's head is its embedding)"
            choices = EMBEDDING_BIT_WIDTHS if role == EMBEDDING else DENSE_BIT_WIDTHS
            return [_Pin(role, 1, 1, _choice(pin.get("bits"), choices, f"{where}, bits"))]
        raise InputError(
            f"{where} has the role {pin['role']!r:.40}. Use {', '.join(_EXPERT_ROLES)}; "
            f'or, with no "experts", {", ".join(self.dense_layers)}; or, with no "layers" either, head or embedding.'
        )


def _read(path: Path) -> dict[str, Any]:
    data = require_small(path, MAX_PLAN_BYTES).read_bytes()
    require_fetched(data, path)
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        content = pyjson5.decode(text, maxdepth=MAX_NESTING)
    except pyjson5.Json5NestingTooDeep:
        raise too_deep(str(path)) from None
    except pyjson5.Json5DecoderException as error:
        raise InputError(
            f"{path} does not parse ({_fault(str(error.message), text)}). Write JSON, with // before any comment."
        ) from None
    _require_sound_tokens(text, path)
    given = {_named(key, _KEYS): value for key, value in content.items()} if isinstance(content, dict) else {}
    version = _number(given.get("version", PLAN_FORMAT.version))
    # Before the keys, since a newer version may have others.
    heading = {
        "format": _named(given.get("format", PLAN_FORMAT.name), [PLAN_FORMAT.name]),
        "version": int(version) if version and version.is_integer() else None,
    }
    PLAN_FORMAT.content_of(heading, path)
    return _fields(content, _KEYS, str(path))


def _fault(message: str, text: str) -> str:
    """pyjson5's message, with a line for its offset and characters for its code points."""
    found = re.search(r" near (\d+)", message)
    if not found or not text.strip():
        return message if text.strip() else "it is empty"
    line = text.count("\n", 0, max(int(found[1]) - 1, 0)) + 1
    plain = message.replace(found[0], "").replace("b'", "'")
    plain = plain.removesuffix(" starting")
    return f"line {line}: " + re.sub(r"U\+([0-9a-f]{4,6})", lambda code: repr(chr(int(code[1], 16))), plain)


def _require_sound_tokens(text: str, path: Path) -> None:
    """Refuse a repeated key, of which pyjson5 keeps the last, and an endless number. `text` must have parsed."""
    objects: list[set[str]] = []
    word = ""
    for token in _TOKEN.findall(text):
        if token == "{":
            objects.append(set())
        elif token == "}":
            objects.pop()
        elif token == ":":
            (key,) = pyjson5.decode(f"{{{word}:0}}")
            if key in objects[-1]:
                raise InputError(f"{path} has the key {key!r:.40} twice. Keep one.")
            objects[-1].add(key)
        elif token[0] in "+-0123456789" and len(token) > _LONGEST_NUMBER:
            raise InputError(f"{path} has a number that is {len(token):,} characters long. Correct {token:.12}...")
        elif not token.startswith("/"):
            word = token


def _named(text: Any, known: Sequence[str]) -> str | None:
    """The name that is meant, in any letter case, with any separator, singular or plural."""
    meant = _bare(str(text))
    return next((name for name in known if _bare(name) == meant), None)


def _name(content: Mapping[str, Any], key: str, known: Sequence[str], path: Path) -> str | None:
    """The known name that this optional key holds."""
    if (value := content.get(key)) is not None and not _named(value, known):
        raise InputError(f"{path}: {key} has {value!r:.40}. Use {choices_text(known)}.")
    return None if value is None else _named(value, known)


@lru_cache(256)
def _bare(word: str) -> str:
    return re.sub(r"[\s_+-]+", "", word.lower()).removesuffix("s")


def _fields(entry: Any, known: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise InputError(f"{where} must be an object, with the keys {', '.join(known)}.")
    fields = {}
    for key, value in entry.items():
        name = _named(key, known)
        if name is None or name in fields:
            fault = f"the key {key!r} twice" if name else f"the unknown key {key!r}"
            raise InputError(f"{where} has {fault}. The keys are {', '.join(known)}.")
        fields[name] = value
    return fields


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _serving(entry: Any, where: str) -> ServingBudget:
    given = _fields(entry, SERVING_FIELDS, where)
    given |= {key: number for key in ("concurrency", "utilization") if (number := _number(given.get(key))) is not None}
    given |= {key: name for key in ("cache", "indexer_cache") if (name := _named(given.get(key), list(Cache)))}
    try:
        return settings_of(ServingBudget, given)
    except InputError as error:
        raise InputError(f"{where} does not work as the flags of the same names. {error}") from error


def _mean(value: Any, bit_widths: Sequence[float], where: str) -> float | None:
    if value is not None and not bit_widths[0] <= (_number(value) or 0) <= bit_widths[-1]:
        raise InputError(f"{where} has {value!r:.40}. Give a number from {bit_widths[0]} to {bit_widths[-1]}.")
    return _number(value)


def _size(value: Any, where: str) -> int:
    try:
        return settings_of(Budget, {"size": value}).size or 0
    except InputError as error:
        raise InputError(f"{where} does not work as the flag of the same name. {error}") from error


def _choice(value: Any, choices: Sequence[Number], where: str, *words: str) -> Number:
    """`words` are other values that the caller takes, for the message."""
    if (number := _number(value)) is None or number not in choices:
        raise InputError(f"{where} has {value!r:.40}. Use {choices_text([*choices, *words])}.")
    return choices[choices.index(number)]


def _numbers(given: Any, allowed: int, where: str) -> int:
    """The mask for 7, "3-9, 12" or a list of those. None, or "all", is all that `allowed` has."""
    if given is None or _named(given, ["all"]):
        return allowed
    mask = 0
    for item in ",".join(map(str, given if isinstance(given, list) else [given])).split(","):
        found = _RUN.fullmatch(item)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        run = (2 << last) - (1 << first) if first <= last < allowed.bit_length() else 0
        if not run or run & ~allowed:
            raise InputError(
                f"{where} has {item.strip()!r:.40}, and this model has {min(_members(allowed))}-"
                f"{max(_members(allowed))} there. Was the plan made for another model?"
            )
        mask |= run
    return mask


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest
