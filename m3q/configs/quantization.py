"""Set a config's `quantization_config`, and mark the configs that a stock loader would load wrongly."""

from collections.abc import Mapping
from typing import Any

AUTO_ROUND, AWQ = "auto-round", "awq"
AWQ_PACKING = "auto_round:auto_awq"  # as auto-round's `packing_format`
# Stock vLLM would take `auto-round`, and ignore widths by expert. It refuses this name unless m3q's plugin is there.
MIXED = "autoround_mixed"
# transformers skips a `quant_method` that it does not know, and fills what it cannot find at random. But it raises,
# and quotes the value, if this key does not name a safetensors file. Only a model's `from_pretrained` reads the key.
WEIGHTS_KEY = "transformers_weights"
_NOT_FOR_TRANSFORMERS = (
    "none, because transformers would load this checkpoint wrongly. "
    "Serve it with `m3q serve`, or decode it with `m3q convert --target bf16`."
)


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
        return {
            key: value
            for key, value in part.items()
            if key not in ("quantization_config", "compression_config", WEIGHTS_KEY)
        }

    result = {key: without(value) if isinstance(value, dict) else value for key, value in without(config).items()}
    if not has_transformers_class or (quantization and not transformers_reads(config.get("model_type"), quantization)):
        result[WEIGHTS_KEY] = _NOT_FOR_TRANSFORMERS
        if isinstance(text := result.get("text_config"), dict):  # all that the text model's own class reads
            text[WEIGHTS_KEY] = _NOT_FOR_TRANSFORMERS
    return result | {"quantization_config": quantization} if quantization else result
