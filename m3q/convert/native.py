"""`--target vllm-native`: the same values, under the names and in a format that vLLM reads."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from m3q.checkpoint.shards import Entry, Shard
from m3q.checkpoint.writer import shard_name
from m3q.configs.auto_round import MIXED, with_quantization
from m3q.configs.scheme import NVFP4, PLAIN, Number, Scheme
from m3q.convert.checks.declaration import check_declaration, why_mixed
from m3q.convert.checks.findings import Findings
from m3q.convert.draft import Draft, Naming, specs_of
from m3q.convert.repack import repacked, rows_of
from m3q.errors import with_count
from m3q.formats import nvfp4
from m3q.formats.gptq import Gptq
from m3q.formats.table import INPUT_SUFFIXES
from m3q.models.dialects import auto_round, compressed_tensors, modelopt
from m3q.models.dialects.reading import CACHE_KEYS, cache_scheme
from m3q.models.dialects.table import refusing_malformed
from m3q.models.inventory import StoredWeight, is_stack, members_of
from m3q.models.model import Model
from m3q.models.roles import Role
from m3q.models.served import served_modules
from m3q.models.survey import Survey

_RESTORE = "Restore the checkpoint's own."


def draft_native(naming: Naming) -> Draft:
    model, schemes = naming.model, _fusable_schemes(naming)
    shards = _shards(naming, schemes, transposed=False)
    survey = Survey.of(naming.config(model.quantization), specs_of(shards))
    if not schemes:
        quantization, why = _unpacked_declaration(survey, model)
    elif reason := why_mixed(survey, served_modules(survey.family, survey.architecture)):
        cache = {key: value for key, value in model.quantization.items() if key in CACHE_KEYS and value}
        quantization, why = auto_round.write(survey) | cache, f"{MIXED}, which needs m3q's vLLM plugin: {reason}"
    else:
        shards = _shards(naming, schemes, transposed=True)
        quantization = _as_compressed_tensors(Survey.of(survey.config, specs_of(shards)), model)
        why = "compressed-tensors, which vLLM serves with no plugin: each layer's experts have one width"

    widened = [model.module_name(role) for role, scheme in schemes.items() if scheme != model.stored(role).scheme]
    notes = (
        [f"{with_count(widened)} takes more bytes for the same values, to match what vLLM fuses it with."]
        if widened
        else []
    )
    scales = (item for role in schemes for item in model.stored(role).activation_scales.items())
    unread = [name for suffix, name in scales if suffix in INPUT_SUFFIXES]  # no kernel for GPTQ takes one
    return Draft(shards, naming.config(quantization), naming.left_out(unread), why, notes)


def _fusable_schemes(naming: Naming) -> dict[Role, Scheme]:
    """For each GPTQ matrix, the narrowest scheme that holds both it and those that are always fused with it."""
    model = naming.model
    schemes: dict[Role, Scheme] = {}
    for module in served_modules(naming.family, model.architecture):
        for group in module.groups(with_plugin=True):
            packed = {role: stored.scheme for role in group if isinstance((stored := model.stored(role)).storage, Gptq)}
            if packed:
                bits = max(scheme.bits for scheme in packed.values())
                schemes |= dict.fromkeys(packed, Scheme(bits, math.gcd(*(s.group_size for s in packed.values()))))
    return schemes


def _shards(naming: Naming, schemes: dict[Role, Scheme], transposed: bool) -> list[Shard]:
    """One for each of the source's, so that a shard in which nothing changes can be linked."""
    model, family = naming.model, naming.family
    entries: dict[Path, dict[str, Entry]] = defaultdict(dict)
    for official, name in naming.passengers.items():
        entries[model.checkpoint.tensors[name].shard][official] = model.passenger_entry(name)
    for holder, stored in model.inventory.weights.items():
        stays_stacked = is_stack(holder) and family.stacks_experts
        for role in [holder] if stays_stacked else members_of(holder, model.architecture.experts):
            parts = (
                repacked(model, role, schemes[role], transposed=transposed) if role in schemes else rows_of(model, role)
            )
            for suffix, entry in parts.items():
                origin = {**stored.tensors, **stored.activation_scales}.get(suffix) or stored.tensors["qweight"]
                name = family.tensor_name(role, suffix)
                if suffix in stored.activation_scales and not origin.startswith(f"{stored.module}."):
                    # It belongs to the attention, and vLLM would not find all such scales under a projection.
                    name = f"{family.name_of(role).rpartition('.')[0]}.{origin.rpartition('self_attn.')[2]}"
                entries[model.checkpoint.tensors[origin].shard][name] = entry
    return [Shard(shard_name(place, len(entries)), entries[path]) for place, path in enumerate(sorted(entries))]


def _unpacked_declaration(survey: Survey, model: Model) -> tuple[dict[str, Any] | None, str]:
    """The section nearest to the source's own that fits the tensors under their new names."""
    is_plain = all(stored.scheme == PLAIN for stored in survey.inventory.weights.values())
    if is_plain and not cache_scheme(model.quantization):
        return None, "unquantized, as the source is, which vLLM serves with no plugin"
    for section in _sections(survey, model):
        findings = Findings()
        with findings.catching():
            check_declaration(replace(survey, config=with_quantization(survey.config, section)), findings)
        if not findings.problems:
            break
    return section, f"{section.get('quant_method')}, in the source's number formats, which vLLM serves with no plugin"


def _sections(survey: Survey, model: Model) -> Iterator[dict[str, Any]]:
    """Each has all of the source's settings. If none fits, the draft's check reports on the last."""
    own, weights = dict(model.quantization), survey.inventory.weights.values()
    yield own
    if any(stored.scheme.number is Number.BLOCK_FP8 for stored in weights):  # its section names no module
        return
    if own.get("quant_method") == "mxfp8":  # no other dialect has M3.1-Flash's scale for each token
        yield own | {"ignored_layers": modelopt.unquantized_modules(survey)}
    is_modelopt = any(stored.storage == nvfp4.MODELOPT for stored in weights)
    yield _as_modelopt(survey, model) if is_modelopt else _as_compressed_tensors(survey, model)


def _as_modelopt(survey: Survey, model: Model) -> dict[str, Any]:
    own, exact_inputs, settings = model.quantization, set(), {}
    if own.get("quant_method") == modelopt.NAME:
        with refusing_malformed(_RESTORE):
            reading = modelopt.ModelOptReading(own)
            exact_inputs = {
                role for role, stored, names in _quantized(survey, model) if not reading.activations(stored, names)
            }
            settings = _without({**own, **own.get("quantization", {})}, {*modelopt.MODULE_KEYS, "quantization"})
    cache = {"kv_cache_quant_algo": algorithm} if (algorithm := modelopt.cache_algorithm(own)) else {}
    return settings | modelopt.write(survey, exact_inputs) | cache


def _as_compressed_tensors(survey: Survey, model: Model) -> dict[str, Any]:
    own, kept, settings = model.quantization, {}, {}
    if own.get("quant_method") == compressed_tensors.NAME:
        with refusing_malformed(_RESTORE):
            reading = compressed_tensors.CompressedTensorsReading(own)
            for role, stored, names in _quantized(survey, model):
                lacks_scale = stored.scheme == NVFP4 and not INPUT_SUFFIXES & stored.activation_scales.keys()
                if not lacks_scale and role.expert in (None, 0):  # a layer's first expert speaks for them all
                    kept[role] = reading.settings(stored, names) or {}
        settings = _without(own, compressed_tensors.MODULE_KEYS)
    cache = {"kv_cache_scheme": scheme} if (scheme := cache_scheme(own)) else {}
    return settings | compressed_tensors.write(survey, kept=kept) | cache


def _quantized(survey: Survey, model: Model) -> Iterator[tuple[Role, StoredWeight, tuple[str, str]]]:
    """The source's quantized matrices, with the names that its config may have for them."""
    for role in survey.architecture.shapes():
        if (stored := model.stored(role)).scheme != PLAIN:
            yield role, stored, model.names(role)


def _without(section: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}
