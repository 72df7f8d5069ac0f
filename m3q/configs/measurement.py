"""What each expert's matrices would cost at each width."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from m3q.configs.plan import BIT_WIDTHS
from m3q.configs.stored import MAX_JSON_VALUES, StoredFormat, replacing
from m3q.errors import InputError

MEASUREMENT_FORMAT = StoredFormat("m3q-measurement", 1, MAX_JSON_VALUES)


@dataclass(frozen=True)
class LayerCosts:
    """One row for each expert. A cost is the predicted KL in nats a token, for each of `BIT_WIDTHS`."""

    tokens: list[int]
    gate_up: list[list[float]]
    down: list[list[float]]

    @property
    def is_whole(self) -> bool:
        rows = self.gate_up + self.down
        return len(self.tokens) == len(self.gate_up) == len(self.down) and all(
            len(row) == len(BIT_WIDTHS) and all(map(math.isfinite, row)) for row in rows
        )


@dataclass(frozen=True)
class Measurement:
    made_from: Mapping[str, Any]  # the source, data and group size that the costs hold for
    layers: Mapping[int, LayerCosts]

    def encode(self) -> bytes:
        layers = {str(index): asdict(costs) for index, costs in sorted(self.layers.items())}
        return MEASUREMENT_FORMAT.encode({"made_from": self.made_from, "widths": BIT_WIDTHS, "layers": layers})

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.encode())

    @classmethod
    def load(cls, path: Path) -> "Measurement":
        content = MEASUREMENT_FORMAT.read(path)
        try:
            layers = {int(index): LayerCosts(**costs) for index, costs in content["layers"].items()}
            if odd := [index for index, costs in layers.items() if not costs.is_whole]:
                raise ValueError(f"layer {odd[0]} lacks a finite cost for some expert and width")
            return cls(content["made_from"], layers)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error!r:.200}). Delete it to measure again.") from error
