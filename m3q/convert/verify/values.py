"""Read the scales, zero points, norms and routers, on which everything else depends, and sample the weights."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch

from m3q.checkpoint.reader import Checkpoint, LazyParts
from m3q.convert.verify.findings import Findings
from m3q.errors import with_count
from m3q.formats.base import STATIC_ZERO_POINT
from m3q.formats.faults import CACHE_RANGE, F32_RANGE, NOT_FINITE, range_fault
from m3q.formats.kv_cache import CACHE_SUFFIXES
from m3q.formats.table import INPUT_SUFFIXES, PLAIN
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.magnitudes import require_plausible, sampled_faults
from m3q.models.model import is_finite
from m3q.models.roles import Kind
from m3q.models.served import served_modules


def check_values(
    index: ModelIndex, checkpoint: Checkpoint, findings: Findings, *, will_be_recoded: bool = False
) -> None:
    """Check scales, magnitudes and NaNs.

    `will_be_recoded` marks a lossless conversion's input: `Model` has sampled it, and some faults get mended.
    """
    faults, placeholders = defaultdict(list), []
    for role, stored in index.inventory.weights.items():
        names = {**stored.tensors, **stored.activation_scales}
        parts = LazyParts(names, partial(_read_part, checkpoint, names))
        found = stored.format.faults(parts, stored.shape, stored.scheme)
        for suffix in sorted(stored.activation_scales.keys() - found.keys() - {STATIC_ZERO_POINT}):
            found[suffix] = range_fault(parts[suffix], CACHE_RANGE if suffix in CACHE_SUFFIXES else F32_RANGE)
        if role.kind in (Kind.NORM, Kind.ROUTER) and stored.scheme == PLAIN:
            if not is_finite(weight := parts["weight"]):
                found["weight"] = NOT_FINITE
            else:
                with findings.catching():
                    require_plausible(weight, weight.abs().max().item(), role, stored.module)
        for suffix, fault in found.items():
            if fault and not (will_be_recoded and fault in stored.format.mendable_faults):
                faults[fault].append(names[suffix])
        placeholders += [names[suffix] for suffix in INPUT_SUFFIXES & names.keys() if (parts[suffix] == 1).all()]
    findings.problems += [f"{with_count(names)} {fault}" for fault, names in faults.items()]
    if not will_be_recoded:
        findings.problems += sampled_faults(checkpoint, index.inventory, index.architecture.experts)
    if placeholders and "moe_quant_algo" not in quantization_section(index.config):  # that scales each token itself
        findings.warnings.append(f"{with_count(placeholders)} is exactly 1, so it was probably never measured.")
    _check_shared_scales(index, checkpoint, findings)


def _read_part(checkpoint: Checkpoint, names: Mapping[str, str], suffix: str) -> torch.Tensor:
    return checkpoint.read(names[suffix])


def _check_shared_scales(index: ModelIndex, checkpoint: Checkpoint, findings: Findings) -> None:
    """Check that fused matrices agree on the scales that they share: a server keeps one, and vLLM only warns."""
    for module in served_modules(index.family, index.architecture):
        for group in module.groups(with_plugin=module.is_routed):
            stored = [weight for role in group if (weight := index.stored(role))]
            for suffix in stored[0].format.shared_suffixes if stored else ():
                names = [name for w in stored if (name := {**w.tensors, **w.activation_scales}.get(suffix))]
                if fault := _disagreement({name: checkpoint.read(name).float().flatten() for name in names}):
                    findings.problems.append(
                        f"{fault}, but vLLM applies one of them to both. Convert the original again."
                    )


def _disagreement(scales: Mapping[str, torch.Tensor]) -> str | None:
    examples = {values.numpy().tobytes(): name for name, values in scales.items()}
    if len(examples) < 2:
        return None
    first, second, *_ = examples.values()
    if len(scales[first]) > 1 or len(scales[second]) > 1:
        return f"{first} and {second} differ"
    return f"{first} is {scales[first].item():.6g} and {second} is {scales[second].item():.6g}"
