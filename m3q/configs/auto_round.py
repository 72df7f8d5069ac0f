"""Read and write AutoRound's `quantization_config`, and mark the configs that a stock loader would load wrongly."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from m3q.configs.patterns import pattern_finds
from m3q.configs.scheme import PLAIN, UNQUANTIZED, Scheme

AUTO_ROUND = "auto-round"
# Stock vLLM would take `auto-round`, and ignore widths by expert. It refuses this name unless m3q's plugin is there.
MIXED = "autoround_mixed"
# transformers skips a `quant_method` that it does not know, and fills what it cannot find at random. But it raises,
# and quotes the value, if this key does not name a safetensors file. Only a model's `from_pretrained` reads the key.
WEIGHTS_KEY = "transformers_weights"
_NOT_FOR_TRANSFORMERS = (
    "none, because transformers would load this checkpoint wrongly. "
    "Serve it with `m3q serve`, or decode it with `m3q convert --target bf16`."
)
# vLLM's own AutoRound loader raises, and quotes the value, if this key does not name one of its back ends.
BACKEND_KEY = "vllm_backend"
_NOT_FOR_STOCK_VLLM = "m3q (install m3q beside vLLM, or run `m3q convert --target vllm-native`)"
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
        **({BACKEND_KEY: _NOT_FOR_STOCK_VLLM} if method == AUTO_ROUND else {}),
        "packing_format": "auto_round:auto_gptq",
        "bits": common.bits,
        "group_size": common.group_size,
        "sym": True,
        "data_type": "int",
        "block_name_to_quantize": layers_prefix,
        "extra_config": {name: entry(schemes[name]) for name in sorted(schemes)},
    }


def transformers_reads(model_type: str | None, section: Mapping[str, Any]) -> bool:
    """Whether transformers decodes every weight of such a checkpoint. Only cases that a test compares are listed."""
    match model_type, section.get("quant_method"):
        case ("granitemoe", "auto-round") | ("minimax_m2", "fp8"):
            return True
        case "minimax_m3_vl", "mxfp8":
            return "moe_quant_algo" not in section
        case "minimax_m2", "compressed-tensors":
            # It decodes all experts by the first group that names any, from their codes and group scales alone.
            groups = list((section.get("config_groups") or {}).values())
            routed = [group for group in groups if any("experts" in target for target in group["targets"])]
            return len(routed) == 1 and all(map(_has_only_codes_and_scales, groups))
    return False


def _has_only_codes_and_scales(group: Mapping[str, Any]) -> bool:
    weights = group.get("weights") or {}
    return (
        group.get("format") in ("pack-quantized", "mxfp4-pack-quantized")
        and weights.get("num_bits") in (2, 4, 8)  # compressed-tensors 0.17 packs other widths in its own way
        and weights.get("symmetric", True)
        and not (weights.get("actorder") or group.get("input_activations"))
    )


def with_quantization(
    config: Mapping[str, Any], quantization: Mapping[str, Any] | None, *, has_transformers_class: bool = True
) -> dict[str, Any]:
    """Return the config with this section in place of any that it had, at the top or one level down.

    If transformers would load the checkpoint wrongly, the result makes it raise.
    """

    def without(part: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key not in ("quantization_config", WEIGHTS_KEY)}

    result = {key: without(value) if isinstance(value, dict) else value for key, value in without(config).items()}
    if not has_transformers_class or (quantization and not transformers_reads(config.get("model_type"), quantization)):
        result[WEIGHTS_KEY] = _NOT_FOR_TRANSFORMERS
        if isinstance(text := result.get("text_config"), dict):  # all that the text model's own class reads
            text[WEIGHTS_KEY] = _NOT_FOR_TRANSFORMERS
    return result | {"quantization_config": quantization} if quantization else result
