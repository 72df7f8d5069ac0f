"""The `quantization_config` of an AutoRound checkpoint, and of `autoround_mixed`, which differs only in its name."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from m3q.configs.scheme import PLAIN, UNQUANTIZED, Scheme

AUTO_ROUND = "auto-round"
# Stock vLLM would take `auto-round`, and ignore widths by expert. It refuses this name unless m3q's plugin is there.
MIXED = "autoround_mixed"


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
