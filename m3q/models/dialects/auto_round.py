"""`auto-round`, `autoround_mixed` and `gptq`: a default scheme for packed integers, with exceptions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from m3q.configs.patterns import pattern_finds
from m3q.configs.plan import DEFAULT_FORMAT, UNQUANTIZED
from m3q.configs.quantization import AUTO_ROUND, AWQ, AWQ_PACKING, MIXED
from m3q.errors import InputError
from m3q.formats.base import Activations, Format, Scheme
from m3q.formats.table import INT, PLAIN, dialect_format, format_named
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.index import PLAIN_METHOD, Method, ModelIndex, StoredWeight
from m3q.models.roles import Kind
from m3q.models.served import ServedModule

GPTQ = "gptq"
_PACKING = "auto_round:auto_gptq"
_ASYMMETRIC = "has sym: false, and vLLM takes zero points only as AWQ or compressed-tensors"
_CONVERT = "Run `m3q convert --target vllm-native`."
_GPTQ_WIDTHS = (4, 8)  # that vLLM runs
_FORMAT_KEY = "format"  # of an entry that is not in integers
# vLLM's own AutoRound loader raises, and quotes the value, if this key does not name one of its back ends.
BACKEND_KEY = "vllm_backend"
_NOT_FOR_STOCK_VLLM = "m3q (install m3q beside vLLM, or run `m3q convert --target vllm-native`)"
_PATTERN_MARKS = frozenset("*+?^$()[]{}|\\")


class DeclaredSchemes:
    """A default scheme for the layers' linears, with exceptions by name or by pattern."""

    def __init__(self, section: Mapping[str, Any], integers: Format = INT) -> None:
        @cache
        def configured(key: str) -> Format:
            return integers if key == DEFAULT_FORMAT else format_named(key).configured(section)

        def scheme(entry: Mapping[str, Any]) -> Scheme:
            bits, group_size = (entry.get(key, section[key]) for key in ("bits", "group_size"))
            format = configured(entry.get(_FORMAT_KEY, DEFAULT_FORMAT))
            return PLAIN if bits >= UNQUANTIZED else format.scheme(bits, group_size)

        self.default = scheme({})
        self.entries = {key: scheme(entry) for key, entry in (section.get("extra_config") or {}).items()}
        self.patterns = [key for key in self.entries if not _PATTERN_MARKS.isdisjoint(key)]
        blocks = section.get("block_name_to_quantize") or ()
        self._blocks = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)

    def scheme_of(self, name: str) -> Scheme:
        if name in self.entries:
            return self.entries[name]
        if pattern := next((key for key in self.patterns if pattern_finds(key, name, anchored=False)), None):
            return self.entries[pattern]
        is_inside = name.startswith(self._blocks) if self._blocks else ".layers." in name
        return self.default if is_inside else PLAIN


def auto_round_config(method: str, schemes: Mapping[str, Scheme], layers_prefix: str) -> dict[str, Any]:
    """Build the config, with an entry for each of `schemes`: the layers' linears and any packed table, by name."""
    common = Counter(scheme for scheme in schemes.values() if scheme != PLAIN).most_common(1)[0][0]

    def entry(scheme: Scheme) -> dict[str, Any]:
        if scheme == PLAIN:
            return {"bits": UNQUANTIZED, "data_type": "float"}
        found: dict[str, Any] = {"bits": scheme.bits}
        found |= {} if scheme.group_size == common.group_size else {"group_size": scheme.group_size}
        return found | ({} if scheme.format == INT else {_FORMAT_KEY: scheme.format.key})

    formats = dict.fromkeys(scheme.format for scheme in schemes.values())
    return {
        "quant_method": method,
        **({BACKEND_KEY: _NOT_FOR_STOCK_VLLM} if method == AUTO_ROUND else {}),
        "packing_format": _PACKING,
        "bits": common.bits,
        "group_size": common.group_size,
        "sym": True,
        "data_type": "int",
        **{key: value for format in formats for key, value in format.settings().items()},
        "block_name_to_quantize": layers_prefix,
        "extra_config": {name: entry(schemes[name]) for name in sorted(schemes)},
    }


def write(index: ModelIndex) -> dict[str, Any]:
    weights = index.inventory.weights.items()
    schemes = {
        stored.module: stored.scheme for role, stored in weights if role.layer is not None and len(stored.shape) == 2
    }
    schemes |= {stored.module: stored.scheme for stored in index.packed_tables.values()}
    return auto_round_config(MIXED, schemes, index.family.layers_prefix)


class AutoRoundReading:
    """Exceptions go by the checkpoint's own names."""

    def __init__(self, section: Mapping[str, Any]) -> None:
        self._packing = section.get("packing_format", _PACKING)
        self.is_awq = self._packing == AWQ_PACKING  # which is stock vLLM's, and not the plugin's
        self._integers = dialect_format(AWQ) if self.is_awq else INT.configured(section)
        self._declared = DeclaredSchemes(section, self._integers)
        self.default = Method(self._declared.default)

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if not self.is_awq and self._packing != _PACKING:
            raise InputError(f"config.json has weights packed as {self._packing}, which vLLM refuses. {_CONVERT}")
        if not self.is_awq and self._integers != INT:
            raise InputError(f"config.json {_ASYMMETRIC}. {_CONVERT}")
        if self.is_awq and module.is_routed:
            return agreed(module, [Method(self._declared.scheme_of(module.prefix))])
        return [Method(self._declared.scheme_of(name)) for name in names]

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
        method = Method(Scheme(INT, settings["bits"], settings["group_size"]))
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
        if settings.get("desc_act") and settings["group_size"] != -1:
            raise InputError(
                f"{subject} has desc_act: true, which vLLM refuses. If g_idx is in order, run "
                "`m3q convert --target vllm-native`, and otherwise `--target bf16`."
            )
        if not settings.get("sym", True):
            raise InputError(f"{subject} {_ASYMMETRIC}. {_CONVERT}")
        if settings["bits"] not in _GPTQ_WIDTHS:
            raise InputError(f"{subject} has {settings['bits']} bits, and vLLM runs `gptq` only at 4 and 8. {_CONVERT}")


def _finds(rule: str, name: str) -> bool:
    return pattern_finds(rule[2:] if rule.startswith(("+:", "-:")) else rule, name, anchored=True)
