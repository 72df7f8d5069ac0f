"""The schemes that a `quantization_config` declares, in compressed-tensors' terms. Quark's are translated."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

QUARK = "quark"
FLAT = "flat_scales"  # m3q's own key among a group's weights: the scales of rows are stored as a vector

_QUARK_TYPES = {"fp4": ("float", 4), "fp8_e4m3": ("float", 8), "int8": ("int", 8)}
_QUARK_STRATEGIES = {"per_tensor": "tensor", "per_channel": "channel", "per_group": "group", "per_block": "block"}


def weight_groups(section: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The format and the `weights` of each group that has any."""
    if section.get("quant_method") == QUARK:
        tables = (section.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
        entries = [section["global_quant_config"], *(entry for table in tables for entry in table.values())]
        groups = [quark_group(entry) for entry in entries]
    elif section.get("quant_method") == "compressed-tensors" or ("format" in section and "quant_method" not in section):
        groups = list((section.get("config_groups") or {}).values())
    else:
        return
    for group in groups:
        if group.get("weights"):
            yield group.get("format") or section.get("format", ""), group["weights"]


def needed_suffixes(groups: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    """The optional parts that every one of these groups' `weights` calls for."""
    groups = list(groups)
    is_asymmetric = all(not weights.get("symmetric", True) for weights in groups)
    found = {"weight_zero_point": is_asymmetric, "weight_g_idx": all(map(is_reordered, groups))}
    return tuple(suffix for suffix, is_needed in found.items() if groups and is_needed)


def is_reordered(weights: Mapping[str, Any]) -> bool:
    """The other values of `actorder` change only the order in which the weights were rounded."""
    return weights.get("actorder") in (True, "group", "dynamic")


def quark_group(entry: Mapping[str, Any] | None) -> dict[str, Any]:
    """One of Quark's layer configs, as a group of compressed-tensors."""
    if not entry or not entry.get("weight"):
        return {}
    weights, inputs = _arguments(entry["weight"]), _arguments(entry.get("input_tensors"))
    assert weights
    if inputs and inputs["strategy"] == "channel":
        inputs["strategy"] = "token"
    match weights:
        case {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": _}:
            name = "mxfp4-pack-quantized"
        case {"type": "float", "num_bits": 8, "group_size": 32, "scale_dtype": _}:
            name = "mxfp8-quantized"
        case {"type": "float", "num_bits": 8} if "scale_dtype" not in weights:
            name, weights[FLAT] = "float-quantized", True
        case _:
            name = "Quark"
    return {"format": name, "weights": weights, "input_activations": inputs}


def _arguments(spec: Any) -> dict[str, Any] | None:
    if not spec:
        return None
    first, *others = spec if isinstance(spec, list) else [spec]  # a list has stages: scales of scales
    names = " then ".join(stage["dtype"] for stage in (first, *others))
    kind, bits = _QUARK_TYPES.get(names, (names, None))
    strategy = _QUARK_STRATEGIES.get(first["qscheme"], first["qscheme"])
    arguments = {"num_bits": bits, "type": kind, "strategy": strategy, "dynamic": bool(first.get("is_dynamic"))}
    arguments["symmetric"] = kind == "float" or first.get("symmetric") is not False
    if strategy == "group":
        arguments["group_size"] = first["group_size"]
    if strategy == "block":
        arguments["block_structure"] = first["block_size"]
    if "e8m0" in f"{first.get('scale_format')} {first.get('scale_type')}":
        arguments["scale_dtype"] = "torch.uint8"
    return arguments
