"""The `quantization_config` of an AutoRound checkpoint, and of `autoround_mixed`, which differs only in its name."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from m3q.configs.patterns import pattern_finds
from m3q.configs.scheme import PLAIN, UNQUANTIZED, Scheme

AUTO_ROUND = "auto-round"
# Stock vLLM would take `auto-round`, and ignore widths by expert. It refuses this name unless m3q's plugin is there.
MIXED = "autoround_mixed"
_PATTERN_MARKS = frozenset("*+?^$()[]{}|\\")


class DeclaredSchemes:
    """A default scheme for the layers' linears, with exceptions by name or by pattern."""

    def __init__(self, section: Mapping[str, Any]) -> None:
        def scheme(entry: Mapping[str, Any]) -> Scheme:
            bits, group_size = (entry.get(key, section[key]) for key in ("bits", "group_size"))
            return PLAIN if bits >= UNQUANTIZED else Scheme(bits, group_size)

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
    """`schemes` has every linear of the layers by its full name. Each gets an entry, so that none is guessed."""
    common = Counter(scheme for scheme in schemes.values() if scheme != PLAIN).most_common(1)[0][0]

    def entry(scheme: Scheme) -> dict[str, Any]:
        if scheme == PLAIN:
            return {"bits": UNQUANTIZED, "data_type": "float"}
        return {"bits": scheme.bits} | (
            {} if scheme.group_size == common.group_size else {"group_size": scheme.group_size}
        )

    return {
        "quant_method": method,
        "packing_format": "auto_round:auto_gptq",
        "bits": common.bits,
        "group_size": common.group_size,
        "sym": True,
        "data_type": "int",
        "block_name_to_quantize": layers_prefix,
        "extra_config": {name: entry(schemes[name]) for name in sorted(schemes)},
    }


def with_quantization(config: Mapping[str, Any], quantization: Mapping[str, Any] | None) -> dict[str, Any]:
    """The config with this section in place of any that it had, at the top or one level down."""

    def without(part: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key != "quantization_config"}

    bare = {key: without(value) if isinstance(value, dict) else value for key, value in without(config).items()}
    return bare | {"quantization_config": quantization} if quantization else bare
