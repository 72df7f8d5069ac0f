"""Read the small tensors on which everything else depends: scales, zero points, norms and routers."""

from collections import defaultdict

import torch

from m3q.checkpoint.reader import Checkpoint
from m3q.configs.scheme import PLAIN, Number
from m3q.convert.checks.findings import Findings
from m3q.errors import with_count
from m3q.formats import e8m0, gptq
from m3q.formats.nvfp4 import Nvfp4
from m3q.formats.table import CODE_SUFFIXES, INPUT_SUFFIXES, SCALE_SUFFIXES
from m3q.models.inventory import StoredWeight, quantization_section
from m3q.models.model import is_finite
from m3q.models.roles import Kind
from m3q.models.served import served_modules
from m3q.models.survey import Survey


def check_values(
    survey: Survey, checkpoint: Checkpoint, findings: Findings, *, must_be_symmetric: bool = False
) -> None:
    is_symmetric = must_be_symmetric or quantization_section(survey.config).get("sym", True)
    faults, placeholders = defaultdict(list), []
    for role, stored in survey.inventory.weights.items():
        is_small = role.kind in (Kind.NORM, Kind.ROUTER) and stored.scheme == PLAIN
        for suffix, name in {**stored.tensors, **stored.activation_scales}.items():
            if suffix in CODE_SUFFIXES and not is_small:
                continue
            if suffix == "qzeros" and not is_symmetric:
                continue
            tensor = checkpoint.read(name)
            if fault := _fault(stored, suffix, tensor):
                faults[fault].append(name)
            elif suffix in INPUT_SUFFIXES and bool((tensor == 1).all()):
                placeholders.append(name)
    findings.problems += [f"{with_count(names)} {fault}" for fault, names in faults.items()]
    if placeholders and "moe_quant_algo" not in quantization_section(survey.config):  # that scales each token itself
        findings.warnings.append(f"{with_count(placeholders)} is exactly 1, so it was probably never measured.")
    _check_shared_scales(survey, checkpoint, findings)


def _fault(stored: StoredWeight, suffix: str, tensor: torch.Tensor) -> str | None:
    damaged = "The checkpoint is damaged: download or make it again."
    if suffix == "qzeros":
        is_right = torch.equal(tensor, gptq.symmetric_zeros(stored.shape, stored.scheme))
        return None if is_right else "holds zero points that are not the symmetric one. Quantize symmetrically."
    if suffix == "g_idx":
        is_right = gptq.keeps_input_order(tensor, stored.scheme)
        return None if is_right else "reorders the inputs, which vLLM no longer does. Quantize without desc_act."
    if suffix == "weight_shape":
        return None if tuple(tensor.tolist()) == stored.shape else f"disagrees with config.json. {damaged}"
    is_exponent = tensor.dtype in (torch.uint8, torch.float8_e8m0fnu)
    values = e8m0.values(tensor) if is_exponent else tensor.float() if tensor.itemsize == 1 else tensor
    if not is_finite(values):
        return f"holds NaN or infinite values. {damaged}"
    if (
        suffix in SCALE_SUFFIXES
        and tensor.numel() > 1
        and not (tensor.view(torch.uint8) if is_exponent else values).any()
    ):
        return f"holds only zeros. {damaged}"
    is_scale = suffix in SCALE_SUFFIXES | INPUT_SUFFIXES and stored.scheme.number is not Number.INTEGER
    if is_scale and values.numel() and (values.min() < 0 or (values.numel() == 1 and not values.any())):
        return f"must be positive. {damaged}"
    return None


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
