"""The dialects that m3q can hold against a checkpoint's tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from m3q.configs.quantization import AUTO_ROUND, MIXED
from m3q.errors import InputError
from m3q.formats.base import Activations
from m3q.formats.table import OTHER_RUNTIMES, PLAIN
from m3q.models.dialects import compressed_tensors, modelopt
from m3q.models.dialects.auto_round import GPTQ, AutoRoundReading, GptqReading
from m3q.models.dialects.awq import AwqReading
from m3q.models.dialects.fp8 import Fp8Reading
from m3q.models.dialects.quark import QuarkReading
from m3q.models.dialects.reading import Reading, Rule, agreed
from m3q.models.index import PLAIN_METHOD, Method, StoredWeight
from m3q.models.served import ServedModule


class _NoSection:
    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        return agreed(module, [PLAIN_METHOD])

    def rules(self) -> Iterable[Rule]:
        return []

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        return None


_READINGS: dict[str, Callable[[Mapping[str, Any]], Reading]] = {
    AUTO_ROUND: AutoRoundReading,
    MIXED: AutoRoundReading,
    GPTQ: GptqReading,
    compressed_tensors.NAME: compressed_tensors.CompressedTensorsReading,
    modelopt.NAME: modelopt.ModelOptReading,
    "mxfp8": modelopt.ModelOptReading,
    "fp8": Fp8Reading,
    "awq": AwqReading,
    "quark": QuarkReading,
}


def reading_of(section: Mapping[str, Any]) -> Reading:
    if not section:
        return _NoSection()
    method = str(section.get("quant_method"))
    if method not in _READINGS:
        raise InputError(f"config.json has quant_method {method!r}, and m3q can check only {', '.join(_READINGS)}.")
    return _READINGS[method](section)


@contextmanager
def refusing_malformed(way_out: str) -> Iterator[None]:
    """Around the use of a reading: any part of a section may be of any JSON type."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise InputError(f"config.json has a malformed quantization_config ({error!r}). {way_out}") from error


def declared_activations(section: Mapping[str, Any], stored: StoredWeight, names: Sequence[str]) -> Activations | None:
    """How a server would round the inputs of a matrix, if it would."""
    if stored.scheme == PLAIN or section.get("quant_method") in (AUTO_ROUND, MIXED):  # which may list 22,000 modules
        return None
    if str(section.get("quant_method")) in OTHER_RUNTIMES:
        return None
    with refusing_malformed("Restore the checkpoint's own."):
        return reading_of(section).activations(stored, names)
