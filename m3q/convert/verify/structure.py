"""Hold the headers against what vLLM's model class needs: every tensor, once, under the name that it reads."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from m3q.configs.plan import EMBEDDING_BIT_WIDTHS
from m3q.configs.quantization import AUTO_ROUND, MIXED
from m3q.convert.verify.declaration import check_declaration
from m3q.convert.verify.findings import CONVERT, Findings
from m3q.errors import with_count
from m3q.formats.kv_cache import CACHE_SUFFIXES
from m3q.formats.table import INPUT_SUFFIXES, INT, PLAIN
from m3q.models.dialects.reading import cache_scheme
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.roles import QUANTIZABLE_KINDS, Kind, Role
from m3q.models.served import naming_faults

_ABSENT = object()
_FLOATS = ("F32", "BF16", "F16")


def check_structure(index: ModelIndex, findings: Findings) -> None:
    findings.problems += index.inventory.problems
    for check in (_check_names, _check_types, _check_cache_scales, _check_vision, _check_config, check_declaration):
        with findings.catching():
            check(index, findings)


def _check_names(index: ModelIndex, findings: Findings) -> None:
    findings.problems += [f"{fault} {CONVERT}" for fault in naming_faults(index.family, index.inventory)]


def _check_types(index: ModelIndex, findings: Findings) -> None:
    coarse, typed_exponents, unread = [], [], defaultdict(list)
    for role, stored in index.inventory.weights.items():
        if stored.scheme != PLAIN and role.kind not in QUANTIZABLE_KINDS and not _is_plugins_table(index, role):
            findings.problems.append(
                f"{stored.module} is {stored.format.name}, but vLLM needs the {role.kind} unquantized."
            )
        elif role.kind is Kind.ROUTER and role.part == "bias" and index.bits(stored) < 32:
            coarse.append(stored.module)
        if stored.format.name in index.family.serving.unread_formats:
            unread[stored.format.name].append(stored.module)
        typed_exponents += [name for name in stored.tensors.values() if index.specs[name].dtype == "F8_E8M0"]
        for suffix, name in stored.activation_scales.items():
            spec, dtypes = index.specs[name], ("F32",) if stored.format.input_scale_suffix else _FLOATS
            if suffix in INPUT_SUFFIXES and (spec.dtype not in dtypes or spec.shape not in ((), (1,))):
                findings.problems.append(f"{name} is {spec}, and must be one {' or '.join(dtypes)} number.")
    for name, modules in unread.items():
        findings.problems.append(
            f"{with_count(modules)} is {name}, whose scales vLLM drops for this family. "
            "Quantize it, or convert it with --target bf16, nvfp4 or mxfp4."
        )
    if typed_exponents:
        findings.problems.append(f"{with_count(typed_exponents)} is F8_E8M0, and vLLM copies it as U8. {CONVERT}")
    if coarse:
        findings.warnings.append(
            f"{with_count(coarse)} is not F32, as MiniMax stores it. That rounding changes which experts are chosen."
        )


def _is_plugins_table(index: ModelIndex, role: Role) -> bool:
    """Whether this is a head, or an embedding at 8 bits, that is packed for m3q's plugin."""
    stored, method = index.packed_tables.get(role), quantization_section(index.config).get("quant_method")
    if not stored or stored.format != INT or method not in (AUTO_ROUND, MIXED):
        return False
    return (
        stored.scheme.bits in EMBEDDING_BIT_WIDTHS if role.kind is Kind.EMBEDDING else not index.architecture.tied_head
    )


def _check_cache_scales(index: ModelIndex, findings: Findings) -> None:
    architecture, by_layer = index.architecture, defaultdict[int | None, dict[str, str]](dict)
    for role, stored in index.inventory.weights.items():
        by_layer[role.layer] |= {key: name for key, name in stored.activation_scales.items() if key in CACHE_SUFFIXES}
    is_by_head = (cache_scheme(quantization_section(index.config)) or {}).get("strategy") == "attn_head"
    for scales in by_layer.values():
        for suffix, name in scales.items():
            heads = architecture.heads if suffix == "q_scale" else architecture.kv_heads
            count, spec = heads if is_by_head else 1, index.specs[name]
            if math.prod(spec.shape) != count or spec.dtype not in _FLOATS:
                wanted = "one float for each head" if is_by_head else "one float"
                findings.problems.append(f"{name} is {spec}, and config.json calls for {wanted}. Export it again.")
        if "v_scale" in scales and "k_scale" not in scales:
            findings.problems.append(
                f"{scales['v_scale']} has no k_scale beside it, and vLLM's FP8 cache needs one. Export it again."
            )


def _check_vision(index: ModelIndex, findings: Findings) -> None:
    vision, found = index.family.vision, index.vision_tensors
    if not vision:
        return
    if index.family.serving.model_class == vision.text_only_class:
        if found:
            findings.problems.append(f"{with_count(list(found.values()))} has no place in a text-only model. {CONVERT}")
        return
    if not found:
        findings.warnings.append(
            "There is no vision tower. Serve it with --language-model-only, or convert with --text-only."
        )
        return
    needed, way_out = vision.shapes(index.config), "Download it again, or convert with --text-only."
    findings.problems += [f"The checkpoint lacks {name}. {way_out}" for name in needed if name not in found]
    for official, name in found.items():
        spec = index.specs[name]
        if official not in needed:
            findings.problems.append(f"{name} has no place in the vision tower that config.json describes. {way_out}")
        elif spec.shape != needed[official] or spec.dtype not in _FLOATS:
            findings.problems.append(
                f"{name} is {spec}, but config.json calls for floats {list(needed[official])}. {way_out}"
            )


def _check_config(index: ModelIndex, findings: Findings) -> None:
    serving = index.family.serving
    official = serving.official_config(index.config) | {"architectures": [serving.model_class]}
    tower = index.family.vision.needed_fields if index.family.vision and index.vision_tensors else ()
    given = (path for path in serving.optional_fields if _at(index.config, path) is not _ABSENT)
    for path in ("architectures", *serving.needed_fields, *tower, *given):
        found, wanted = _at(index.config, path), _at(official, path)
        if found is _ABSENT:
            findings.problems.append(f"config.json lacks {path}, which vLLM needs or would guess. {CONVERT}")
        elif found != wanted:
            findings.problems.append(f"config.json has {path} {found!r:.80}, and vLLM needs {wanted!r:.80}. {CONVERT}")
    shared = index.architecture.layer_shapes.get(
        Role(Kind.SHARED_EXPERT, "gate", max(index.architecture.moe_layers, default=0))
    )
    if shared and shared[0] % index.architecture.expert_width:
        findings.warnings.append("The shared expert's width is no multiple of a routed one's, which vLLM 0.33 needs.")


def _at(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key, _ABSENT) if isinstance(config, Mapping) else _ABSENT
    return config
