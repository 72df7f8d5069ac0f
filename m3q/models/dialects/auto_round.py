"""`auto-round`, `autoround_mixed` and `gptq`: a default scheme, with exceptions by the checkpoint's own names."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from m3q.configs.auto_round import MIXED, DeclaredSchemes, auto_round_config
from m3q.configs.patterns import pattern_finds
from m3q.configs.scheme import PLAIN, Scheme
from m3q.formats.gptq import Gptq
from m3q.models.dialects.reading import Rule
from m3q.models.served import ServedModule
from m3q.models.survey import PLAIN_METHOD, Method, Survey


def write(survey: Survey) -> dict[str, Any]:
    weights = survey.inventory.weights.items()
    schemes = {
        stored.module: stored.scheme for role, stored in weights if role.layer is not None and len(stored.shape) == 2
    }
    return auto_round_config(MIXED, schemes, survey.family.layers_prefix)


def _method(scheme: Scheme) -> Method:
    return PLAIN_METHOD if scheme == PLAIN else Method(Gptq.name, scheme)


class AutoRoundReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        self._declared = DeclaredSchemes(section)
        self.default = _method(self._declared.default)
        listed = section.get("modules_in_block_to_quantize") or []  # GPTQ's: parts of names, perhaps in groups
        self._listed = [part for entry in listed for part in ([entry] if isinstance(entry, str) else entry)]

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if self._listed and not module.is_routed and not any(part in module.asked[0] for part in self._listed):
            return [PLAIN_METHOD] * len(names)
        return [_method(self._declared.scheme_of(name)) for name in names]

    def rules(self) -> Iterable[Rule]:
        for key, scheme in self._declared.entries.items():
            matches = partial(pattern_finds, key, anchored=False) if key in self._declared.patterns else None
            yield Rule(key, scheme != PLAIN, matches)
