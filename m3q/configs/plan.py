"""The width of every matrix."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from m3q.configs.stored import StoredFormat

PLAN_FORMAT = StoredFormat("m3q-plan", 1)
DEFAULT_FORMAT = "int"
BIT_WIDTHS = (2, 3, 4, 8)  # of that format
UNQUANTIZED = 16
GROUP_SIZES = (32, 64, 128)


def choices_text(choices: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"


class LayerWidths(NamedTuple):
    """One entry for each expert. Gate and up share a width, because servers multiply by them as one."""

    gate_up: tuple[int, ...]
    down: tuple[int, ...]

    @property
    def mean(self) -> float:
        """Gate and up together are twice the size of down."""
        return (2 * sum(self.gate_up) + sum(self.down)) / (3 * len(self.down))


def width_shares(layers: Iterable[LayerWidths]) -> dict[int, float]:
    """The share of routed-expert weights at each width."""
    sizes = Counter(bits for layer in layers for bits in (*layer.gate_up, *layer.gate_up, *layer.down))
    return {bits: sizes[bits] / sizes.total() for bits in sorted(sizes)}


@dataclass(frozen=True)
class Plan:
    group_size: int
    dense_bits: int
    layers: Mapping[int, LayerWidths]
    dense_pins: Mapping[tuple[str, int], int] = field(default_factory=dict)  # by role and layer
    serving: Mapping[str, Any] | None = None  # the budget that it was solved for
    format: str = DEFAULT_FORMAT  # of the experts

    @property
    def expert_bits(self) -> float:
        total = sum(2 * sum(layer.gate_up) + sum(layer.down) for layer in self.layers.values())
        return total / sum(3 * len(layer.down) for layer in self.layers.values())

    def width_shares(self) -> dict[int, float]:
        return width_shares(self.layers.values())

    def to_json(self) -> dict[str, Any]:
        pins = [
            {"role": role, "layers": layer, "bits": bits} for (role, layer), bits in sorted(self.dense_pins.items())
        ]
        layers = {str(index): widths._asdict() for index, widths in sorted(self.layers.items())}
        serving = {"serving": self.serving} if self.serving else {}
        return {"group_size": self.group_size, "dense_bits": self.dense_bits, **serving, "pins": pins, "layers": layers}

    @classmethod
    def load(cls, path: Path) -> "Plan":
        """Read one that m3q wrote. `plan_file.py` reads those that users may have edited."""
        found = PLAN_FORMAT.read(path)
        layers = {int(n): LayerWidths(tuple(it["gate_up"]), tuple(it["down"])) for n, it in found["layers"].items()}
        pins = {(pin["role"], pin["layers"]): pin["bits"] for pin in found["pins"]}
        return cls(found["group_size"], found["dense_bits"], layers, pins, found.get("serving"))

    def save(self, path: Path) -> None:
        PLAN_FORMAT.write(path, self.to_json())
