"""Read the scales, zero points, norms and routers, on which everything else depends, and sample the weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from m3q.checkpoint.reader import Checkpoint
from m3q.configs.scheme import PLAIN
from m3q.convert.checks.findings import Findings
from m3q.errors import with_count
from m3q.formats import gptq
from m3q.formats.nvfp4 import Nvfp4
from m3q.formats.scales import CACHE_RANGE, F32_RANGE, NOT_FINITE, range_fault
from m3q.formats.table import CACHE_SUFFIXES, INPUT_SUFFIXES
from m3q.models.inventory import quantization_section
from m3q.models.magnitudes import require_plausible, sampled_faults
from m3q.models.model import is_finite
from m3q.models.roles import Kind
from m3q.models.served import served_modules
from m3q.models.survey import Survey


class _LazyParts(Mapping[str, torch.Tensor]):
    """A weight's tensors by suffix, each read when it is first used."""

    def __init__(self, checkpoint: Checkpoint, names: Mapping[str, str]) -> None:
        self._checkpoint, self._names, self._read = checkpoint, names, dict[str, torch.Tensor]()

    def __getitem__(self, suffix: str) -> torch.Tensor:
        if suffix not in self._read:
            self._read[suffix] = self._checkpoint.read(self._names[suffix])
        return self._read[suffix]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def check_values(
    survey: Survey, checkpoint: Checkpoint, findings: Findings, *, must_be_symmetric: bool = False
) -> None:
    """`must_be_symmetric` marks a lossless conversion's input: `Model` has sampled it, and zero points get mended."""
    faults, placeholders = defaultdict(list), []
    for role, stored in survey.inventory.weights.items():
        names = {**stored.tensors, **stored.activation_scales}
        parts = _LazyParts(checkpoint, names)
        found = stored.storage.faults(parts, stored.shape, stored.scheme)
        for suffix in sorted(stored.activation_scales.keys() - found.keys()):
            found[suffix] = range_fault(parts[suffix], CACHE_RANGE if suffix in CACHE_SUFFIXES else F32_RANGE)
        if role.kind in (Kind.NORM, Kind.ROUTER) and stored.scheme == PLAIN:
            if not is_finite(weight := parts["weight"]):
                found["weight"] = NOT_FINITE
            else:
                with findings.catching():
                    require_plausible(weight, weight.abs().max().item(), role, stored.module)
        for suffix, fault in found.items():
            if fault and not (must_be_symmetric and fault == gptq.UNSHIFTED_ZEROS):
                faults[fault].append(names[suffix])
        placeholders += [names[suffix] for suffix in INPUT_SUFFIXES & names.keys() if (parts[suffix] == 1).all()]
    findings.problems += [f"{with_count(names)} {fault}" for fault, names in faults.items()]
    if not must_be_symmetric:
        findings.problems += sampled_faults(checkpoint, survey.inventory, survey.architecture.experts)
    if placeholders and "moe_quant_algo" not in quantization_section(survey.config):  # that scales each token itself
        findings.warnings.append(f"{with_count(placeholders)} is exactly 1, so it was probably never measured.")
    _check_shared_scales(survey, checkpoint, findings)


def _check_shared_scales(survey: Survey, checkpoint: Checkpoint, findings: Findings) -> None:
    """vLLM keeps one global scale for the matrices that it fuses, and only warns if they had several."""
    for module in served_modules(survey.family, survey.architecture):
        for group in module.groups(with_plugin=module.is_routed):
            stored = [weight for role in group if (weight := survey.stored(role))]
            if not stored or not isinstance(dialect := stored[0].storage, Nvfp4):
                continue
            for suffix in (dialect.global_scale, dialect.input_scale):
                names = [name for w in stored if (name := {**w.tensors, **w.activation_scales}.get(suffix))]
                examples = {checkpoint.read(name).sum().item(): name for name in names}
                if len(examples) > 1:
                    first, second, *_ = (f"{name} is {value:.6g}" for value, name in examples.items())
                    findings.problems.append(
                        f"{first} and {second}, but vLLM applies one of them to both. Convert the original again."
                    )
