"""The width of every matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from m3q.configs.scheme import GROUP_SIZES, UNQUANTIZED, WIDTHS, Scheme, choices_text
from m3q.configs.stored import StoredFormat
from m3q.errors import InputError

PLAN_FORMAT = StoredFormat("m3q-plan", 1)


class LayerWidths(NamedTuple):
    """One entry for each expert. Gate and up share a width, because servers multiply by them as one."""

    gate_up: tuple[int, ...]
    down: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    group_size: int
    dense_bits: int
    layers: Mapping[int, LayerWidths]

    @property
    def expert_bits(self) -> float:
        """The mean width of routed-expert weights. Gate and up together are twice the size of down."""
        total = sum(2 * sum(layer.gate_up) + sum(layer.down) for layer in self.layers.values())
        return total / sum(3 * len(layer.down) for layer in self.layers.values())

    @property
    def dense_scheme(self) -> Scheme | None:
        return None if self.dense_bits == UNQUANTIZED else Scheme(self.dense_bits, self.group_size)

    def to_json(self) -> dict[str, Any]:
        layers = {str(index): widths._asdict() for index, widths in sorted(self.layers.items())}
        return {"group_size": self.group_size, "dense_bits": self.dense_bits, "layers": layers}

    def save(self, path: Path) -> None:
        PLAN_FORMAT.write(path, self.to_json())

    @classmethod
    def even(cls, bits: float, group_size: int, dense_bits: int, moe_layers: tuple[int, ...], experts: int) -> "Plan":
        """The two widths around `bits`, taking turns, for when nothing is known of the experts."""
        low = max(width for width in WIDTHS[:-1] if width <= bits)
        high = WIDTHS[WIDTHS.index(low) + 1]
        raised = [int(count * (bits - low) / (high - low) + 1e-9) for count in range(len(moe_layers) * experts + 1)]
        widths = tuple(high if after > before else low for before, after in pairwise(raised))
        shares = (widths[start : start + experts] for start in range(0, len(widths), experts))
        return cls(
            group_size, dense_bits, {index: LayerWidths(w, w) for index, w in zip(moe_layers, shares, strict=True)}
        )

    @classmethod
    def load(cls, path: Path, moe_layers: tuple[int, ...], experts: int) -> "Plan":
        """Read a plan, which a user may have edited, for a model with these layers and experts."""
        content = PLAN_FORMAT.read(path)
        if unknown := sorted(content.keys() - {"group_size", "dense_bits", "layers"}):
            raise InputError(f"{path} has the unknown key {unknown[0]!r}. Remove it.")
        layers = content.get("layers")
        if not isinstance(layers, dict) or layers.keys() != {str(index) for index in moe_layers}:
            raise InputError(
                f'{path} needs one entry in "layers" for each layer with experts, {moe_layers[0]} to '
                f"{moe_layers[-1]}. Was it made for another model?"
            )
        return cls(
            _choice(content.get("group_size"), GROUP_SIZES, f"{path}: group_size"),
            _choice(content.get("dense_bits"), (*WIDTHS, UNQUANTIZED), f"{path}: dense_bits"),
            {index: _widths(layers[str(index)], experts, f"{path}: layer {index}") for index in moe_layers},
        )


def _choice(value: Any, choices: tuple[int, ...], where: str) -> int:
    if value not in choices:
        raise InputError(f"{where} has {value!r}. Use {choices_text(choices)}.")
    return int(value)


def _widths(entry: Any, experts: int, where: str) -> LayerWidths:
    if not isinstance(entry, dict) or entry.keys() != set(LayerWidths._fields):
        raise InputError(f'{where} needs the keys "gate_up" and "down", and no others.')
    columns = []
    for part in LayerWidths._fields:
        widths = entry[part] if isinstance(entry[part], list) else [entry[part]] * experts
        if len(widths) != experts:
            raise InputError(f"{where}, {part} has {len(widths)} widths. Give {experts}, or one number for all.")
        columns.append(tuple(_choice(width, WIDTHS, f"{where}, {part}") for width in widths))
    return LayerWidths(*columns)
