"""`fp8`, as MiniMax M2 declares it: every linear of the layers is block FP8, unless it is listed.

With no block size, each matrix has one scale.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from m3q.errors import InputError
from m3q.formats.base import STATIC_SCALE, Activations
from m3q.formats.table import SCALED_FP8, dialect_format
from m3q.models.dialects.compressed_tensors import activations_of
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.index import PLAIN_METHOD, Method, StoredWeight
from m3q.models.served import ServedModule

NAME = "fp8"
_BY_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}


class Fp8Reading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        self._ignored: list[str] = section.get("ignored_layers") or section.get("modules_to_not_convert") or []
        blocks, scheme = section.get("weight_block_size"), section.get("activation_scheme", "dynamic")
        format = dialect_format(NAME).configured({"weight_block_size": blocks}) if blocks else SCALED_FP8
        self._method = Method(format.scheme(), has_input_scale=scheme == "static")
        if blocks and scheme != "dynamic":
            raise InputError(
                f'config.json has activation_scheme {scheme!r:.40}, and vLLM runs block FP8 only with "dynamic". '
                "Restore the checkpoint's own."
            )

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if module.is_routed:
            skipped = [any(module.prefix in entry for entry in self._ignored)]
        else:
            skipped = [
                ".layers." not in name or bool({name, module.prefix} & {*self._ignored}) for name in module.asked
            ]
        return agreed(module, (PLAIN_METHOD if skip else self._method for skip in skipped))

    def rules(self) -> Iterable[Rule]:
        return [Rule(entry, quantizes=False) for entry in self._ignored]

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        if stored.format == SCALED_FP8:
            is_static = self._method.has_input_scale
            return Activations(stored.format, STATIC_SCALE) if is_static else activations_of(stored, _BY_TOKEN)
        return Activations(stored.format) if NAME in stored.format.dialects else None
