"""Refuse, by its name, a format that m3q does not read. Its tensors would be taken for damage, or decoded wrongly."""

from collections.abc import Iterator, Mapping
from typing import Any

from m3q.configs.quantization import AUTO_ROUND, AWQ, AWQ_PACKING, MIXED
from m3q.errors import InputError
from m3q.formats import declared
from m3q.formats.gptq import VERSION_2_PACKINGS
from m3q.formats.table import FORMATS, OTHER_RUNTIMES, compressed_tensors_scheme

_METHODS = {AUTO_ROUND, MIXED, "gptq", *(dialect for each in FORMATS for dialect in each.dialects)}
_PACKINGS = ("auto_round:auto_gptq", AWQ_PACKING, *VERSION_2_PACKINGS)
_ALGORITHMS = {algorithm for each in FORMATS for algorithm in each.modelopt_algorithms}
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")  # Quark's


def require_readable(section: Mapping[str, Any]) -> None:
    try:
        name = next(_unread(section), None)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise InputError(
            f"config.json has a malformed quantization_config ({error!r}). Restore the checkpoint's own."
        ) from error
    if name:
        raise InputError(
            f"config.json says that the weights are in {name:.200}, which m3q does not read. "
            "Start from the unquantized model, or from an export in one of the formats of docs/formats.md."
        )


def _unread(section: Mapping[str, Any]) -> Iterator[str]:
    method = section.get("quant_method")
    if str(method).startswith("modelopt") or "quant_algo" in section:  # it goes by several names, or by none
        method = "modelopt"
    if str(method) in OTHER_RUNTIMES:
        return
    if method is None and {"bits", "group_size"} <= section.keys() and section.keys().isdisjoint({"sym", "desc_act"}):
        yield "MLX's format"
    if method is not None and method not in _METHODS:
        yield f"the format {method!r}"
    elif method in (AUTO_ROUND, MIXED):
        if (packing := section.get("packing_format", _PACKINGS[0])) not in _PACKINGS:
            yield f"auto-round's packing {packing!r}"
    elif method == "gptq":
        yield from _gptq(section)
    elif method == AWQ:
        yield from _awq(section)
    elif method == "modelopt":
        yield from _modelopt(section.get("quantization", section))
    elif method == declared.QUARK:
        yield from _quark(section)
    else:
        yield from _compressed_tensors(section)
    for name, weights in declared.weight_groups(section):
        if not compressed_tensors_scheme(name, weights):
            width = f"{weights['num_bits']}-bit " if weights["num_bits"] else ""
            yield f"{name} with {width}{weights.get('type', 'int')} weights, scaled by {weights.get('strategy')}"


def _gptq(section: Mapping[str, Any]) -> Iterator[str]:
    for key in ("checkpoint_format", "format"):
        if section.get(key) not in (None, "gptq", "gptq_v2"):
            yield f"GPTQ's {section[key]!r} packing"
    if section.get("is_marlin_format"):
        yield "GPTQ's 'marlin' packing"
    if section.get("pack_dtype") not in (None, "int32"):
        yield f"GPTQ packed into {section['pack_dtype']!r}"
    if section.get("rotation"):
        yield f"GPTQ with a {section['rotation']!r} rotation"
    # GPTQModel stores these widths in planes, under the usual shapes.
    widths = {entry.get("bits") for entry in (section, *(section.get("dynamic") or {}).values()) if entry}
    if "gptqmodel" in str(section.get("meta")).lower() and not widths.isdisjoint({5, 6, 7}):
        yield "GPTQModel's planar packing"


def _awq(section: Mapping[str, Any]) -> Iterator[str]:
    for key in ("version", "checkpoint_format", "format"):
        if str(section.get(key) or "gemm").lower() != "gemm":
            yield f"AWQ's {section[key]!r} packing"
    if section.get("backend") == "llm-awq":
        yield "AWQ's 'llm-awq' packing"
    if (bits := section.get("bits", section.get("w_bit", 4))) != 4:
        yield f"AWQ at {bits!r} bits"


def _modelopt(section: Mapping[str, Any]) -> Iterator[str]:
    for entry in (section, *(section.get("quantized_layers") or {}).values()):
        if (algorithm := entry.get("quant_algo")) and algorithm.upper() not in (*_ALGORITHMS, "MIXED_PRECISION"):
            yield f"ModelOpt's {algorithm!r}"


def _quark(section: Mapping[str, Any]) -> Iterator[str]:
    if (form := (section.get("export") or {}).get("weight_format", "real_quantized")) != "real_quantized":
        yield f"Quark's {form!r} export"
    steps = section.get("algo_config") or []
    for step in [steps] if isinstance(steps, Mapping) else steps:
        if step.get("name") == "rotation" and any(map(step.get, _ONLINE_ROTATIONS)):
            yield "Quark with rotations at run time"


def _compressed_tensors(section: Mapping[str, Any]) -> Iterator[str]:
    if (sparsity := (section.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"compressed-tensors' {sparsity!r}"
    for transform in ((section.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not place["location"].startswith("weight") for place in transform["apply"]):
            yield f"compressed-tensors with {transform['type']!r} transforms at run time"
