"""The bit width of every matrix."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from m3q.configs.stored import StoredFormat

PLAN_FORMAT = StoredFormat("m3q-plan", 2)
FORMAT_KEY = "expert_format"  # in stored files, where "format" names the kind of file
DEFAULT_FORMAT = "int"
BIT_WIDTHS = (2, 3, 4, 8)  # of routed experts in that format
INTEGER_BIT_WIDTHS = (2, 3, 4, 5, 6, 8)  # of any other matrix in it
UNQUANTIZED = 16
DENSE_BIT_WIDTHS = (*INTEGER_BIT_WIDTHS, UNQUANTIZED)
AUTO = "auto"  # for `dense_bits`: the solver chooses
GROUP_SIZES = (32, 64, 128)

HEAD, EMBEDDING = "head", "embedding"
EMBEDDING_BIT_WIDTHS = (8, UNQUANTIZED)
# A role in a layer has two bit widths, since servers fuse q with k and v, and gate with up.
FUSED_GROUPS = {
    "attention": ("attention_qkv", "attention_o"),
    "shared_expert": ("shared_expert_gate_up", "shared_expert_down"),
    "dense_mlp": ("dense_mlp_gate_up", "dense_mlp_down"),
}
DenseKey = tuple[str, int | None]  # a fused group and its layer; or the head or the embedding, and None


def choices_text(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def format_entry(key: str) -> dict[str, str]:
    """The experts' format as a stored file has it. The default is left out, so that older releases read the file."""
    return {} if key == DEFAULT_FORMAT else {FORMAT_KEY: key}


def format_suffix(key: str | None) -> str:
    """What the experts' format adds to an output's default name."""
    return "" if key in (None, DEFAULT_FORMAT) else f"-{key}"


class LayerWidths(NamedTuple):
    """A bit width for each expert; whole ones are ints. Gate and up share one, since servers fuse them."""

    gate_up: tuple[float, ...]
    down: tuple[float, ...]

    @property
    def mean(self) -> float:
        """The mean over the layer's weights. Gate and up together are twice the size of down."""
        return (2 * sum(self.gate_up) + sum(self.down)) / (3 * len(self.down))


def bit_width_shares(layers: Iterable[LayerWidths]) -> dict[float, float]:
    """The share of routed-expert weights at each bit width."""
    sizes = Counter(bits for layer in layers for bits in (*layer.gate_up, *layer.gate_up, *layer.down))
    return {bits: sizes[bits] / sizes.total() for bits in sorted(sizes)}


def by_role(pins: Mapping[DenseKey, int]) -> list[tuple[DenseKey, int]]:
    """List dense bit widths in order, under their role's name where its two groups agree."""
    joined = dict(pins)
    for role, (first, second) in FUSED_GROUPS.items():
        for (group, layer), bits in pins.items():
            if group == first and pins.get((second, layer)) == bits:
                joined[role, layer] = bits
                del joined[first, layer], joined[second, layer]
    return sorted(joined.items())


@dataclass(frozen=True)
class Plan:
    group_size: int
    dense_bits: int
    layers: Mapping[int, LayerWidths]
    dense_pins: Mapping[DenseKey, int] = field(default_factory=dict)  # the exceptions to `dense_bits_of`'s default
    serving: Mapping[str, Any] | None = None  # the budget that it was solved for
    format: str = DEFAULT_FORMAT  # of the experts

    @property
    def expert_bits(self) -> float:
        total = sum(2 * sum(layer.gate_up) + sum(layer.down) for layer in self.layers.values())
        return total / sum(3 * len(layer.down) for layer in self.layers.values())

    def bit_width_shares(self) -> dict[float, float]:
        return bit_width_shares(self.layers.values())

    def dense_bits_of(self, key: DenseKey) -> int:
        """Unless they are pinned, the head and the embedding are not quantized."""
        return self.dense_pins.get(key, UNQUANTIZED if key[1] is None else self.dense_bits)

    def to_json(self) -> dict[str, Any]:
        pinned = defaultdict(list)
        for (role, layer), bits in by_role(self.dense_pins):
            pinned[role, bits].append(layer)
        pins = [
            {"role": role, **({} if numbers == [None] else {"layers": numbers}), "bits": bits}
            for (role, bits), numbers in pinned.items()
        ]
        layers = {str(index): bit_widths._asdict() for index, bit_widths in sorted(self.layers.items())}
        serving = {"serving": self.serving} if self.serving else {}
        settings = {**format_entry(self.format), "group_size": self.group_size, "dense_bits": self.dense_bits}
        return {**settings, **serving, "pins": pins, "layers": layers}

    @classmethod
    def load(cls, path: Path) -> "Plan":
        """Read one that m3q wrote. `plan_file.py` reads those that users may have edited."""
        found = PLAN_FORMAT.read(path)
        layers = {int(n): LayerWidths(tuple(it["gate_up"]), tuple(it["down"])) for n, it in found["layers"].items()}
        pins: dict[DenseKey, int] = {}
        for pin in found["pins"]:
            numbers = pin["layers"] if isinstance(pin.get("layers"), list) else [pin.get("layers")]
            pins |= dict.fromkeys(product(FUSED_GROUPS.get(pin["role"], [pin["role"]]), numbers), pin["bits"])
        key = found.get(FORMAT_KEY, DEFAULT_FORMAT)
        return cls(found["group_size"], found["dense_bits"], layers, pins, found.get("serving"), key)

    def save(self, path: Path) -> None:
        PLAN_FORMAT.write(path, self.to_json())
