"""The predicted loss of every matrix at each bit width."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, Strict

from m3q.configs.plan import BIT_WIDTHS, DEFAULT_FORMAT, FORMAT_KEY, INTEGER_BIT_WIDTHS
from m3q.configs.stored import MAX_JSON_VALUES, StoredFormat, replacing, validated
from m3q.errors import InputError

MEASUREMENT_FORMAT = StoredFormat("m3q-measurement", 2, MAX_JSON_VALUES)
_WAY_OUT = "Delete it to measure again."
_Number = Annotated[FiniteFloat, Strict()]


@dataclass(frozen=True)
class LayerCosts:
    """One row for each expert. A cost is the predicted KL in nats a token, at each of the format's bit widths."""

    tokens: list[int]
    gate_up: list[list[_Number]]
    down: list[list[_Number]]


@dataclass(frozen=True)
class DenseCosts:
    """Those of a fused group in one layer, the head or the embedding, at each of `INTEGER_BIT_WIDTHS`."""

    role: str
    layer: int | None
    costs: Annotated[list[_Number], Field(min_length=len(INTEGER_BIT_WIDTHS), max_length=len(INTEGER_BIT_WIDTHS))]


@dataclass(frozen=True)
class Measurement:
    made_from: Mapping[str, Any]  # the source, data, group size and format that the costs hold for
    layers: Mapping[int, LayerCosts]
    bit_widths: Annotated[tuple[int | float, ...], Field(alias="widths")] = BIT_WIDTHS
    dense: tuple[DenseCosts, ...] = ()  # version 1 has none

    @property
    def format(self) -> str:
        return self.made_from.get(FORMAT_KEY, DEFAULT_FORMAT)

    def encode(self) -> bytes:
        layers = {str(index): asdict(costs) for index, costs in sorted(self.layers.items())}
        content = {"made_from": self.made_from, "widths": self.bit_widths, "layers": layers}
        return MEASUREMENT_FORMAT.encode(content | {"dense": list(map(asdict, self.dense))})

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.encode())

    @classmethod
    def load(cls, path: Path) -> "Measurement":
        found = validated(cls, MEASUREMENT_FORMAT.read(path), path, _WAY_OUT)
        for index, costs in found.layers.items():
            shape = [len(found.bit_widths)] * len(costs.tokens)
            if any(list(map(len, rows)) != shape for rows in (costs.gate_up, costs.down)):
                raise InputError(f"{path} is damaged: layer {index} lacks a cost for some expert. {_WAY_OUT}")
        return found
