"""`quark`: one config for every linear, with others by pattern, and exclusions by name."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from m3q.formats.base import Activations
from m3q.formats.declared import QUARK, quark_group
from m3q.formats.table import dialect_format
from m3q.models.dialects.compressed_tensors import activations_of, matches, method_of
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.index import PLAIN_METHOD, Method, StoredWeight
from m3q.models.roles import Kind
from m3q.models.served import ServedModule

NAME = QUARK


class QuarkReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        excluded: list[str] = section.get("exclude") or []
        self._excluded_names = {entry for entry in excluded if not entry.startswith("re:")}
        self._excluded_patterns = [entry for entry in excluded if entry.startswith("re:")]
        self._default = quark_group(section["global_quant_config"])
        self._groups = {key: quark_group(entry) for key, entry in (section.get("layer_quant_config") or {}).items()}

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        inside = f"{module.prefix}."
        has_excluded_expert = module.is_routed and any(name.startswith(inside) for name in self._excluded_names)
        if module.members[0].kind is Kind.HEAD or has_excluded_expert or self._is_excluded(module.prefix):
            return agreed(module, [PLAIN_METHOD])
        return agreed(module, map(self._method, (module.prefix,) if module.is_routed else module.asked))

    def rules(self) -> Iterable[Rule]:
        return [Rule(entry, False, partial(matches, entry)) for entry in self._excluded_patterns]

    def settings(self, stored: StoredWeight, names: Sequence[str]) -> dict[str, Any]:
        """Return the settings of a matrix, as those of a group of compressed-tensors."""
        group = next((self._groups[key] for name in names if (key := self._pattern(name))), self._default)
        return {"input_activations": group.get("input_activations")}

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        return activations_of(stored, self.settings(stored, names)["input_activations"])

    def _is_excluded(self, name: str) -> bool:
        return name in self._excluded_names or any(matches(entry, name) for entry in self._excluded_patterns)

    def _pattern(self, name: str) -> str:
        """With no wildcard, vLLM takes an entry for any module whose name is a part of it."""
        return next((key for key in self._groups if (fnmatchcase(name, key) if "*" in key else name in key)), "")

    def _method(self, name: str) -> Method:
        if self._is_excluded(name):
            return PLAIN_METHOD
        method, own = method_of(self._groups.get(self._pattern(name), self._default)), dialect_format(NAME).scheme()
        is_renamed = own.format.stock_scheme(own) == method.scheme
        return method._replace(scheme=own) if is_renamed else method
