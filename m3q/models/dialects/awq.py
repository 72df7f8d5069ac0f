"""`awq`: one scheme for every linear, unless a part of its name is listed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from m3q.configs.quantization import AWQ
from m3q.errors import InputError
from m3q.formats.base import Activations
from m3q.formats.table import dialect_format
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.index import PLAIN_METHOD, Method, StoredWeight
from m3q.models.roles import Kind
from m3q.models.served import ServedModule


class AwqReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        self._section = section
        self.listed: list[str] = section.get("modules_to_not_convert") or []
        group_size = section["q_group_size" if "q_group_size" in section else "group_size"]
        self._method = Method(dialect_format(AWQ).scheme(group_size=group_size))

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if "zero_point" not in self._section:
            raise InputError("config.json lacks zero_point, which vLLM needs. Run `m3q convert --target vllm-native`.")
        is_head = module.members[0].kind is Kind.HEAD
        if self._is_listed(module.prefix) or (is_head and not self._section.get("lm_head")):
            return agreed(module, [PLAIN_METHOD])
        asked = (module.prefix,) if module.is_routed else module.asked
        return agreed(module, (PLAIN_METHOD if self._is_listed(name) else self._method for name in asked))

    def rules(self) -> Iterable[Rule]:
        return []  # an entry that misses shows as a wrong method

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        return None

    def _is_listed(self, name: str) -> bool:
        return any(part in name for part in self.listed)
