"""`auto-round`, `autoround_mixed` and `gptq`: a default scheme for packed integers, with exceptions."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from m3q.configs.auto_round import MIXED, DeclaredSchemes, auto_round_config
from m3q.configs.patterns import pattern_finds
from m3q.configs.scheme import PLAIN, Scheme
from m3q.errors import InputError
from m3q.formats.gptq import Gptq
from m3q.formats.spec import Activations
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.inventory import StoredWeight
from m3q.models.roles import Kind
from m3q.models.served import ServedModule
from m3q.models.survey import PLAIN_METHOD, Method, Survey

GPTQ = "gptq"
_GPTQ_WIDTHS = (4, 8)  # that vLLM runs


def write(survey: Survey) -> dict[str, Any]:
    weights = survey.inventory.weights.items()
    schemes = {
        stored.module: stored.scheme for role, stored in weights if role.layer is not None and len(stored.shape) == 2
    }
    return auto_round_config(MIXED, schemes, survey.family.layers_prefix)


def _method(scheme: Scheme) -> Method:
    return PLAIN_METHOD if scheme == PLAIN else Method(Gptq.name, scheme)


class AutoRoundReading:
    """Exceptions go by the checkpoint's own names."""

    def __init__(self, section: Mapping[str, Any]) -> None:
        self._declared = DeclaredSchemes(section)
        self.default = _method(self._declared.default)

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        return [_method(self._declared.scheme_of(name)) for name in names]

    def rules(self) -> Iterable[Rule]:
        for key, scheme in self._declared.entries.items():
            matches = partial(pattern_finds, key, anchored=False) if key in self._declared.patterns else None
            yield Rule(key, scheme != PLAIN, matches)

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        return None


class GptqReading:
    """Exceptions are the patterns of `dynamic`. They meet vLLM's name for a fused module, and the first match wins."""

    def __init__(self, section: Mapping[str, Any]) -> None:
        self._section = section
        self._dynamic: Mapping[str, Any] = section.get("dynamic") or {}
        listed = section.get("modules_in_block_to_quantize") or []  # parts of names, perhaps in groups
        self.listed = [part for entry in listed for part in ([entry] if isinstance(entry, str) else entry)]

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        self._require_runnable({}, "config.json")
        pattern = next((key for key in self._dynamic if _finds(key, module.prefix)), "")
        is_head = module.members[0].kind is Kind.HEAD
        if pattern.startswith("-:") or (is_head and not self._section.get("lm_head")):
            return agreed(module, [PLAIN_METHOD])
        settings = {**self._section, **self._dynamic.get(pattern, {})}
        method = Method(Gptq.name, Scheme(settings["bits"], settings["group_size"]))
        if self.listed and not module.is_routed:
            is_listed = (any(part in name for part in self.listed) for name in module.asked)
            methods = agreed(module, (method if found else PLAIN_METHOD for found in is_listed))
        else:
            methods = agreed(module, [method])
        # With no list, vLLM leaves alone a linear that the headers show unpacked, whatever its rule says.
        if methods[0] != PLAIN_METHOD and (settings["bits"] < PLAIN.bits or self.listed or module.is_routed):
            self._require_runnable(settings, f"config.json's rule {pattern!r:.200}")
        return methods

    def rules(self) -> Iterable[Rule]:
        return []  # a pattern that misses shows as a wrong method, and exporters write many that match nothing

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        return None

    def _require_runnable(self, overrides: Mapping[str, Any], subject: str) -> None:
        settings = {**self._section, **overrides}
        if not settings.get("sym", True):
            raise InputError(f"{subject} has sym: false, and vLLM runs only symmetric GPTQ. Quantize symmetrically.")
        if settings["bits"] not in _GPTQ_WIDTHS:
            fault = f"has {settings['bits']} bits, and vLLM runs `gptq` only at 4 and 8"
        elif settings.get("desc_act") and settings["group_size"] != -1:
            fault = "has desc_act: true, which vLLM refuses"
        else:
            return
        raise InputError(f"{subject} {fault}. Run `m3q convert --target vllm-native`.")


def _finds(rule: str, name: str) -> bool:
    return pattern_finds(rule[2:] if rule.startswith(("+:", "-:")) else rule, name, anchored=True)
