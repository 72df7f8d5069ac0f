"""What each expert's matrices would cost at each width."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from m3q.configs.scheme import WIDTHS
from m3q.configs.stored import StoredFormat
from m3q.errors import InputError

MEASUREMENT_FORMAT = StoredFormat("m3q-measurement", 1)


@dataclass(frozen=True)
class LayerCosts:
    """One row for each expert. A cost is the predicted KL in nats a token, for each of `WIDTHS`."""

    tokens: list[int]
    gate_up: list[list[float]]
    down: list[list[float]]


@dataclass(frozen=True)
class Measurement:
    made_from: Mapping[str, Any]  # the source, data and group size that the costs hold for
    layers: Mapping[int, LayerCosts]

    def save(self, path: Path) -> None:
        layers = {str(index): asdict(costs) for index, costs in sorted(self.layers.items())}
        MEASUREMENT_FORMAT.write(path, {"made_from": self.made_from, "widths": WIDTHS, "layers": layers})

    @classmethod
    def load(cls, path: Path) -> "Measurement":
        content = MEASUREMENT_FORMAT.read(path)
        try:
            layers = {int(index): LayerCosts(**costs) for index, costs in content["layers"].items()}
            return cls(content["made_from"], layers)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Delete it to measure again.") from error
