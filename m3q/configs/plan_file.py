"""A plan file as a user may have edited it: a budget, and any widths that are not left to the solver."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import json5

from m3q.configs.budget import SERVING_FIELDS, Budget, Mix
from m3q.configs.plan import PLAN_FORMAT, LayerWidths
from m3q.configs.scheme import GROUP_SIZES, UNQUANTIZED, WIDTHS, choices_text
from m3q.configs.settings import settings_of
from m3q.configs.stored import require_fetched, require_shallow, require_small, too_deep
from m3q.errors import InputError

MAX_PLAN_BYTES = 4_000_000  # with every width of M2, a plan is 0.1 MB
DENSE_ROLES = ("attention", "shared_expert", "dense_mlp")
_EXPERT_ROLES = {"experts": LayerWidths._fields, "gate_up": ("gate_up",), "down": ("down",)}
_DENSE_WIDTHS = (*WIDTHS, UNQUANTIZED)
_KEYS = ("format", "version", "bits", "group_size", "dense_bits", "mix", "pins", "layers", "serving")
_RUN = re.compile(r"\s*(\d{1,6})(?:\.0)?\s*(?:(?:-|–|\.\.)\s*(\d{1,6})\s*)?")


@dataclass(frozen=True)
class Extent:
    """What a plan may name in a model."""

    moe_layers: Sequence[int]
    experts: int
    dense_layers: dict[str, Sequence[int]]  # by role


@dataclass
class PlanFile:
    bits: float | None = None
    group_size: int | None = None
    dense_bits: int | None = None
    pinned: dict[tuple[int, str, int], int] = field(default_factory=dict)  # by layer, part and expert
    dense_pins: dict[tuple[str, int], int] = field(default_factory=dict)
    mix: Mix | None = None
    serving: Budget | None = None  # the GPUs that the solution must fit
    written_pins: list[Any] = field(default_factory=list)
    written_layers: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, extent: Extent) -> "PlanFile":
        content = _read(path)
        plan = cls(bits=_mean(content.get("bits"), f"{path}: bits"))
        for key, choices in (("group_size", GROUP_SIZES), ("dense_bits", _DENSE_WIDTHS)):
            if content.get(key) is not None:
                setattr(plan, key, _choice(content[key], choices, f"{path}: {key}"))
        if content.get("mix") is not None:
            if not (mix := _named(content["mix"], list(Mix))):
                raise InputError(f"{path}: mix has {content['mix']!r:.40}. Use {' or '.join(Mix)}.")
            plan.mix = Mix(mix)
        if content.get("serving"):
            plan.serving = _serving(content["serving"], f"{path}: serving")
        plan.written_layers, plan.written_pins = content.get("layers") or {}, content.get("pins") or []
        if not isinstance(plan.written_layers, dict) or not isinstance(plan.written_pins, list):
            raise InputError(f'{path} needs an object for "layers" and a list for "pins".')
        for key, entry in plan.written_layers.items():
            for layer in _numbers(key, extent.moe_layers, f"{path}: layers"):
                plan._add_layer(layer, entry, extent.experts, f"{path}: layer {layer}")
        for number, pin in enumerate(plan.written_pins, 1):
            plan._add_pin(pin, extent, f"{path}: pin {number}")
        return plan

    def _add_layer(self, layer: int, entry: Any, experts: int, where: str) -> None:
        entry = entry if isinstance(entry, dict) else dict.fromkeys(LayerWidths._fields, entry)
        for part, given in _fields(entry, LayerWidths._fields, where).items():
            widths = given if isinstance(given, list) else [given] * experts
            if len(widths) != experts:
                raise InputError(f"{where}, {part} has {len(widths)} widths. Give {experts}, or one number for all.")
            for expert, width in enumerate(widths):
                self.pinned[layer, part, expert] = _choice(width, WIDTHS, f"{where}, {part}")

    def _add_pin(self, written: Any, extent: Extent, where: str) -> None:
        pin = _fields(written, ("role", "layers", "experts", "bits"), where)
        role = _named(pin.get("role", "experts"), (*_EXPERT_ROLES, *DENSE_ROLES)) or ""
        if role in _EXPERT_ROLES:
            layers = _numbers(pin.get("layers"), extent.moe_layers, f"{where}, layers")
            experts = _numbers(pin.get("experts"), range(extent.experts), f"{where}, experts")
            bits = _choice(pin.get("bits"), WIDTHS, f"{where}, bits")
            self.pinned |= dict.fromkeys(product(layers, _EXPERT_ROLES[role], experts), bits)
        elif extent.dense_layers.get(role) and "experts" not in pin:
            layers = _numbers(pin.get("layers"), extent.dense_layers[role], f"{where}, layers")
            self.dense_pins |= dict.fromkeys(
                product([role], layers), _choice(pin.get("bits"), _DENSE_WIDTHS, f"{where}, bits")
            )
        else:
            dense = ", ".join(name for name, layers in extent.dense_layers.items() if layers)
            raise InputError(
                f"{where} has the role {pin['role']!r:.40}. Use {', '.join(_EXPERT_ROLES)}; "
                f'or, with no "experts", {dense}.'
            )


def _read(path: Path) -> dict[str, Any]:
    data = require_small(path, MAX_PLAN_BYTES).read_bytes()
    require_fetched(data, path)

    def without_repeats(pairs: Any) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{path} has the key {twice[0]!r:.40} twice. Keep one.")
        return dict(pairs)

    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        try:  # json5 takes seconds over the widths that m3q writes for a real model
            content = json.loads(text, object_pairs_hook=without_repeats)
        except ValueError:
            content = json5.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError as error:
        fault = str(error).replace("<string>:", "line ")
        raise InputError(f"{path} does not parse ({fault}). Write JSON, with // before any comment.") from None
    require_shallow([content], str(path))
    given = {_named(key, _KEYS): value for key, value in content.items()} if isinstance(content, dict) else {}
    version = _number(given.get("version", PLAN_FORMAT.version))
    # Before the keys, since a newer version may have others.
    heading = {
        "format": _named(given.get("format", PLAN_FORMAT.name), [PLAN_FORMAT.name]),
        "version": int(version) if version and version.is_integer() else None,
    }
    PLAN_FORMAT.content_of(heading, path)
    return _fields(content, _KEYS, str(path))


def _named(text: Any, known: Sequence[str]) -> str | None:
    """The name that is meant, in any letter case, with any separator, singular or plural."""

    def bare(word: Any) -> str:
        return re.sub(r"[\s_+-]+", "", str(word).lower()).removesuffix("s")

    return next((name for name in known if bare(name) == bare(text)), None)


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


def _serving(entry: Any, where: str) -> Budget:
    given = _fields(entry, SERVING_FIELDS, where)
    try:
        return settings_of(Budget, given)
    except InputError as error:
        raise InputError(f"{where} does not work as the flags of the same names. {error}") from error


def _mean(value: Any, where: str) -> float | None:
    if value is not None and not WIDTHS[0] <= (_number(value) or 0) <= WIDTHS[-1]:
        raise InputError(f"{where} has {value!r:.40}. Give a number from {WIDTHS[0]} to {WIDTHS[-1]}, such as 3.2.")
    return _number(value)


def _choice(value: Any, choices: tuple[int, ...], where: str) -> int:
    if (number := _number(value)) is None or number not in choices:
        raise InputError(f"{where} has {value!r:.40}. Use {choices_text(choices)}.")
    return int(number)


def _numbers(given: Any, allowed: Sequence[int], where: str) -> Sequence[int]:
    """From 7, "3-9, 12" or a list of those. None, or "all", is all."""
    if given is None or _named(given, ["all"]):
        return allowed
    numbers: list[int] = []
    for item in ",".join(map(str, given if isinstance(given, list) else [given])).split(","):
        found = _RUN.fullmatch(item)
        run = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not run or not all(number in allowed for number in run):
            raise InputError(
                f"{where} has {item.strip()!r:.40}, and this model has {allowed[0]}-{allowed[-1]} there. "
                "Was the plan made for another model?"
            )
        numbers += run
    return numbers
