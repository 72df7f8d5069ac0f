"""The dialects that m3q can hold against a checkpoint's tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from m3q.configs.auto_round import AUTO_ROUND, MIXED
from m3q.errors import InputError
from m3q.models.dialects import compressed_tensors, modelopt
from m3q.models.dialects.auto_round import AutoRoundReading
from m3q.models.dialects.fp8 import Fp8Reading
from m3q.models.dialects.reading import Reading, Rule, agreed
from m3q.models.served import ServedModule
from m3q.models.survey import PLAIN_METHOD, Method


class _NoSection:
    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        return agreed(module, [PLAIN_METHOD])

    def rules(self) -> Iterable[Rule]:
        return []


_READINGS: dict[str, Callable[[Mapping[str, Any]], Reading]] = {
    AUTO_ROUND: AutoRoundReading,
    MIXED: AutoRoundReading,
    "gptq": AutoRoundReading,
    compressed_tensors.NAME: compressed_tensors.CompressedTensorsReading,
    modelopt.NAME: modelopt.ModelOptReading,
    "mxfp8": modelopt.ModelOptReading,
    "fp8": Fp8Reading,
}


def reading_of(section: Mapping[str, Any]) -> Reading:
    if not section:
        return _NoSection()
    method = str(section.get("quant_method"))
    if method not in _READINGS:
        raise InputError(f"config.json has quant_method {method!r}, and m3q can check only {', '.join(_READINGS)}.")
    return _READINGS[method](section)
