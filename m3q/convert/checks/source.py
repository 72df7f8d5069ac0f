"""Compare a checkpoint with the one that it was made from: decoded weights, and side files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from m3q.checkpoint.reader import are_equal
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.scheme import PLAIN, UNQUANTIZED, Number
from m3q.convert.checks.findings import Findings
from m3q.convert.checks.side_files import compare_side_files
from m3q.errors import InputError, with_count
from m3q.models.architecture import section
from m3q.models.model import Model
from m3q.models.roles import DOWN, GATE, QUANTIZABLE_KINDS, UP, Kind, Role

# Squared error relative to the squared weights, by width. Error feedback raises it to about half of these on
# purpose; a misplaced matrix or a doubled scale gives 1 or more.
_LARGEST_ERROR = {2: 0.8, 3: 0.4, 4: 0.15, 8: 0.02}
_SAME_FORMAT_ERROR = 1e-5  # a global scale's reciprocal is not exact
_CHANGED_ON_PURPOSE = ("max_position_embeddings", "_token_id")


def compare_with_source(
    model: Model, source: Model, manifest: Manifest | None, findings: Findings, progress: Progress
) -> None:
    shapes = model.architecture.shapes()
    if shapes != source.architecture.shapes():
        raise InputError(f"{source.checkpoint.folder} has other dimensions, so it is not this checkpoint's source.")
    _compare_configs(model, source, findings)
    by_layer = defaultdict(list)
    for role in shapes:
        by_layer[role.layer or 0].append(role)
    # Decoded from a quantized checkpoint, it equals that one, but not that one's own source.
    was_rounded = bool(manifest and manifest.is_rounded and manifest.expert_bits >= UNQUANTIZED)
    for layer in progress.track("Comparing", range(len(by_layer)), len(by_layer)):
        for role in by_layer[layer]:
            with findings.catching():
                _compare_weight(model, source, role, was_rounded)
    _compare_passengers(model, source, findings)
    compare_side_files(model, source, manifest, findings)


def _compare_configs(model: Model, source: Model, findings: Findings) -> None:
    """Another RoPE base or routing scale changes no shape, and every answer."""
    configs = (each.family.serving.official_config(each.checkpoint.config) for each in (model, source))
    found, wanted = (dict(_numbers(section(config, "text_config", config))) for config in configs)
    for key in sorted(found.keys() & wanted.keys()):
        if found[key] != wanted[key]:
            report = findings.warnings if key.endswith(_CHANGED_ON_PURPOSE) else findings.problems
            report.append(f"config.json has {key} {found[key]}, and the source's has {wanted[key]}. Restore it.")


def _numbers(config: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and key != "quantization_config":
            yield from _numbers(value)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield key, value


def _compare_weight(model: Model, source: Model, role: Role, was_rounded: bool) -> None:
    found, wanted = model.weight(role), source.weight(role)
    limit = _error_limit(model, source, role, was_rounded)
    if not limit:
        wanted = wanted.to(found.dtype)
    error = whole = 0.0
    for ours, theirs in zip(found.flatten().split(1 << 22), wanted.flatten().split(1 << 22), strict=True):
        error += torch.dist(ours.double(), theirs.double()).item() ** 2
        whole += torch.linalg.vector_norm(theirs, dtype=torch.float64).item() ** 2
    if error > limit * whole + (1e-12 if limit else 0):
        expected = f"at most {limit:g} is usual for {model.stored(role).scheme}" if limit else "they should be equal"
        raise InputError(
            f"{model.module_name(role)} differs from the source's, by a relative squared error of "
            f"{error / (whole or 1):.2g}; {expected}. Make it again, or check that this is its source."
        )


def _error_limit(model: Model, source: Model, role: Role, was_rounded: bool) -> float:
    scheme, before = model.stored(role).scheme, source.stored(role).scheme
    if scheme == PLAIN:
        may_differ = (
            was_rounded and role.kind in QUANTIZABLE_KINDS and before.bits >= 8 and before.number is not Number.INTEGER
        )
        return _LARGEST_ERROR[2] if may_differ else 0
    if scheme.number is before.number and scheme.bits >= before.bits:
        return 0 if scheme.number is Number.INTEGER else _SAME_FORMAT_ERROR
    if role.kind is Kind.EXPERT and role.part == DOWN:  # the tuner lets it make up for gate, up and earlier layers
        return _LARGEST_ERROR[
            min(4, *(model.stored(role._replace(part=part)).scheme.bits for part in (GATE, UP, DOWN)))
        ]
    return _LARGEST_ERROR[scheme.bits]


def _compare_passengers(model: Model, source: Model, findings: Findings) -> None:
    originals = {role: name for name, role in source.inventory.passengers.items()}

    def is_kept(name: str, role: Role) -> bool:
        if source.adapter and source.adapter.changes(role):
            return torch.equal(found := model.passenger(name), source.passenger(originals[role]).to(found.dtype))
        return are_equal(model.checkpoint.tensors[name], source.checkpoint.tensors[originals[role]])

    changed = [
        name for name, role in model.inventory.passengers.items() if role not in originals or not is_kept(name, role)
    ]
    if changed:
        findings.problems.append(f"{with_count(changed)} differs from the source's, and should be equal.")
