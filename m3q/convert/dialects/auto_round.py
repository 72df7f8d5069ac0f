"""`auto-round`, `autoround_mixed` and `gptq`: a default scheme, with exceptions by the checkpoint's own names."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from m3q.configs.auto_round import MIXED, auto_round_config
from m3q.configs.scheme import UNQUANTIZED as UNQUANTIZED_BITS
from m3q.configs.scheme import Scheme
from m3q.convert.dialects.reading import Rule, pattern_finds
from m3q.convert.served import ServedModule
from m3q.convert.survey import UNQUANTIZED, Method, Survey
from m3q.formats.gptq import Gptq

_PATTERN_MARKS = frozenset("*+?^$()[]{}|\\")


def write(survey: Survey) -> dict[str, Any]:
    weights = survey.inventory.weights.items()
    schemes = {
        stored.module: stored.scheme for role, stored in weights if role.layer is not None and len(stored.shape) == 2
    }
    return auto_round_config(MIXED, schemes, survey.family.layers_prefix)


class AutoRoundReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        self._default = {"bits": section["bits"], "group_size": section["group_size"]}
        self._entries: Mapping[str, Mapping[str, Any]] = section.get("extra_config") or {}
        self._patterns = [key for key in self._entries if not _PATTERN_MARKS.isdisjoint(key)]
        blocks = section.get("block_name_to_quantize") or ()
        self._blocks = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        return [self._method(name) for name in names]

    def rules(self) -> Iterable[Rule]:
        for key, entry in self._entries.items():
            matches = None if _PATTERN_MARKS.isdisjoint(key) else partial(pattern_finds, key, anchored=False)
            yield Rule(key, self._method_of(entry) != UNQUANTIZED, matches)

    @property
    def default(self) -> Method:
        return self._method_of({})

    def _method(self, name: str) -> Method:
        if name in self._entries:
            return self._method_of(self._entries[name])
        if pattern := next((key for key in self._patterns if pattern_finds(key, name, anchored=False)), None):
            return self._method_of(self._entries[pattern])
        is_inside = name.startswith(self._blocks) if self._blocks else ".layers." in name
        return self.default if is_inside else UNQUANTIZED

    def _method_of(self, entry: Mapping[str, Any]) -> Method:
        bits, group_size = (entry.get(key, default) for key, default in self._default.items())
        return UNQUANTIZED if bits >= UNQUANTIZED_BITS else Method(Gptq.name, Scheme(bits, group_size))
