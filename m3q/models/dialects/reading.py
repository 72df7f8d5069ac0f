"""What every dialect's reader provides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from m3q.errors import InputError
from m3q.formats.base import Activations
from m3q.formats.kv_cache import FP8_CACHE
from m3q.models.index import Method, StoredWeight
from m3q.models.served import ServedModule

CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype")


class Rule(NamedTuple):
    """One per-module entry of a config."""

    text: str
    quantizes: bool
    matches: Callable[[str], bool] | None = None  # None for an entry that is a module's name


class Reading(Protocol):
    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        """What the server would build for each member, given the members' names in the checkpoint."""

    def rules(self) -> Iterable[Rule]: ...

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        """How the server would round the inputs of a quantized matrix, which the config may list by any of `names`."""


def cache_scheme(section: Mapping[str, Any]) -> dict[str, Any] | None:
    """How the key-value cache is to be rounded, from any dialect, in the terms of compressed-tensors."""
    places = [place for place in (section.get("quantization"), section) if isinstance(place, Mapping)]
    found = next((place[key] for key in CACHE_KEYS for place in places if place.get(key)), None)
    if isinstance(export := section.get("export"), Mapping) and export.get("kv_cache_group"):  # Quark's
        found = found or "FP8"
    if not found:
        return None
    if isinstance(found, Mapping):
        return FP8_CACHE | dict(found)
    name = str(found).upper()
    return FP8_CACHE | {"num_bits": 4 if "FP4" in name else 8, "type": "int" if "INT" in name else "float"}


def agreed(module: ServedModule, answers: Iterable[Method]) -> list[Method]:
    """The one method of a fused module, for each of its members."""
    first, *others = dict.fromkeys(answers)
    if others:
        raise InputError(
            f"config.json gives one part of {module.prefix} as {first} and another as {others[0]}, and vLLM builds "
            "them as one module. Run `m3q convert --target vllm-native`."
        )
    return [first] * len(module.members)
