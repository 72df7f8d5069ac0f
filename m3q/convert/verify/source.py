"""Compare a checkpoint with the one that it was made from: its config, decoded weights and side files."""

from collections import defaultdict

import torch

from m3q.checkpoint.reader import are_equal
from m3q.configs.manifest import Manifest
from m3q.configs.plan import UNQUANTIZED
from m3q.configs.progress import Progress
from m3q.convert.verify.findings import Findings
from m3q.convert.verify.pruning import pruned_shapes
from m3q.convert.verify.source_config import compare_configs
from m3q.convert.verify.source_files import compare_side_files
from m3q.convert.verify.source_weights import LayerComparison
from m3q.errors import InputError, with_count
from m3q.formats.base import DTYPES
from m3q.models.model import Model
from m3q.models.roles import QUANTIZABLE_KINDS, TABLE_KINDS, Kind, Role


def compare_with_source(
    model: Model, source: Model, manifest: Manifest | None, findings: Findings, progress: Progress
) -> None:
    shapes, experts = model.architecture.shapes(), model.architecture.experts
    if shapes != pruned_shapes(source.architecture, experts) or model.family.title != source.family.title:
        raise InputError(f"{source.checkpoint.folder} has other dimensions, so it is not this checkpoint's source.")
    if is_pruned := experts < source.architecture.experts:
        findings.warnings.append(
            f"It keeps {experts} of the source's {source.architecture.experts} experts in each layer. "
            "`m3q eval --tasks kl` measures what that costs."
        )
    has_tower = any(role.kind is Kind.VISION for role in model.inventory.passthrough.values())
    configs = model.checkpoint.config, source.checkpoint.config
    compare_configs(model.family, *configs, has_tower, findings, is_pruned=is_pruned)

    by_layer = defaultdict(list)
    for role in shapes:
        by_layer[role.layer].append(role)
    layers, rounded = list(by_layer.values()), _once_rounded(manifest)
    for number in progress.track("Comparing", range(len(layers)), len(layers)):
        LayerComparison(model, source, rounded).run(layers[number], findings)
    _compare_passthrough(model, source, is_pruned, findings)
    compare_side_files(model.checkpoint.folder, source.checkpoint.folder, manifest, findings)


def _once_rounded(manifest: Manifest | None) -> frozenset[Kind]:
    """What may differ though it is unquantized: a decoded checkpoint equals its input, but not that one's source."""
    if not manifest or not manifest.is_rounded or manifest.expert_bits < UNQUANTIZED:
        return frozenset()
    return QUANTIZABLE_KINDS | (TABLE_KINDS if manifest.may_have_packed_tables else set())


def _compare_passthrough(model: Model, source: Model, is_pruned: bool, findings: Findings) -> None:
    originals = {role: name for name, role in source.inventory.passthrough.items()}

    def is_kept(name: str, role: Role) -> bool:
        ours, theirs = model.checkpoint.tensors[name], source.checkpoint.tensors[originals[role]]
        is_cast = ours.spec.dtype != theirs.spec.dtype and DTYPES[ours.spec.dtype].itemsize > 1  # as to AWQ's F16
        if is_cast or (source.adapter and source.adapter.changes(role)):
            found = model.passthrough_tensor(name)
            return torch.equal(found, source.passthrough_tensor(originals[role]).to(found.dtype))
        return are_equal(ours, theirs)

    # A draft layer is pruned along with the others, and changes no answer.
    compared = (item for item in model.inventory.passthrough.items() if not (is_pruned and item[1].kind is Kind.DRAFT))
    if changed := [name for name, role in compared if role not in originals or not is_kept(name, role)]:
        findings.problems.append(f"{with_count(changed)} differs from the source's, and should be equal.")
