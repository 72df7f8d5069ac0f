"""`--target vllm-native`: the same values, under the names and in a format that vLLM reads."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from m3q.checkpoint.shards import Entry, Shard
from m3q.checkpoint.writer import shard_name
from m3q.configs.auto_round import MIXED
from m3q.configs.scheme import PLAIN, Number, Scheme
from m3q.convert.checks.declaration import check_declaration, why_mixed
from m3q.convert.checks.findings import Findings
from m3q.convert.draft import Draft, Naming, specs_of
from m3q.convert.repack import repacked, rows_of
from m3q.errors import with_count
from m3q.formats import nvfp4
from m3q.formats.gptq import Gptq
from m3q.models.dialects import auto_round, compressed_tensors, modelopt
from m3q.models.inventory import is_stack, members_of, quantization_section
from m3q.models.roles import Role
from m3q.models.served import served_modules
from m3q.models.survey import Survey


def draft_native(naming: Naming) -> Draft:
    schemes = _fusable_schemes(naming)
    shards = _shards(naming, schemes, transposed=False)
    survey = Survey.of(naming.config(quantization_section(naming.model.checkpoint.config)), specs_of(shards))
    if not schemes:
        quantization, why = _unpacked_declaration(survey)
    elif reason := why_mixed(survey, served_modules(survey.family, survey.architecture)):
        quantization, why = auto_round.write(survey), f"{MIXED}, which needs m3q's vLLM plugin: {reason}"
    else:
        shards = _shards(naming, schemes, transposed=True)
        quantization = compressed_tensors.write(Survey.of(survey.config, specs_of(shards)))
        why = "compressed-tensors, which vLLM serves with no plugin: each layer's experts have one width"

    model = naming.model
    widened = [model.module_name(role) for role, scheme in schemes.items() if scheme != model.stored(role).scheme]
    notes = (
        [f"{with_count(widened)} takes more bytes for the same values, to match what vLLM fuses it with."]
        if widened
        else []
    )
    return Draft(shards, naming.config(quantization), naming.left_out([]), why, notes)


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
                entries[model.checkpoint.tensors[origin].shard][family.tensor_name(role, suffix)] = entry
    return [Shard(shard_name(place, len(entries)), entries[path]) for place, path in enumerate(sorted(entries))]


def _unpacked_declaration(survey: Survey) -> tuple[dict[str, Any] | None, str]:
    """The source's own section if it still fits the tensors under their new names, or else a new one."""
    weights, findings = survey.inventory.weights.values(), Findings()
    if all(stored.scheme == PLAIN for stored in weights):
        return None, "unquantized, as the source is, which vLLM serves with no plugin"
    with findings.catching():
        check_declaration(survey, findings)
    section = dict(quantization_section(survey.config))
    is_block_fp8 = any(stored.scheme.number is Number.BLOCK_FP8 for stored in weights)  # its section names no module
    if findings.problems and not is_block_fp8:
        is_modelopt = any(stored.storage == nvfp4.MODELOPT for stored in weights)
        section = modelopt.write(survey) if is_modelopt else compressed_tensors.write(survey)
    return section, f"{section.get('quant_method')}, in the source's number formats, which vLLM serves with no plugin"
