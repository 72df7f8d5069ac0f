"""Compare a checkpoint with the one that it was made from: its config, decoded weights and side files."""

import filecmp
from collections import defaultdict

import torch

from m3q.checkpoint.reader import are_equal
from m3q.checkpoint.side_files import SideFiles
from m3q.configs.card import CARD_FILE
from m3q.configs.manifest import MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.plan import UNQUANTIZED
from m3q.configs.progress import Progress
from m3q.convert.verify.findings import Findings
from m3q.convert.verify.source_config import compare_configs
from m3q.errors import InputError, with_count
from m3q.formats.table import PLAIN
from m3q.models.model import Model
from m3q.models.roles import DOWN, GATE, QUANTIZABLE_KINDS, TABLE_KINDS, UP, Kind, Role
from m3q.quantize.tolerance import LARGEST_ERROR, largest_error, plain_rounding_explains, relative_error

_REWRITTEN_BY_TOOLS = (".gitattributes",)


def compare_with_source(
    model: Model, source: Model, manifest: Manifest | None, findings: Findings, progress: Progress
) -> None:
    shapes = model.architecture.shapes()
    if shapes != source.architecture.shapes() or model.family.title != source.family.title:
        raise InputError(f"{source.checkpoint.folder} has other dimensions, so it is not this checkpoint's source.")
    has_tower = any(role.kind is Kind.VISION for role in model.inventory.passthrough.values())
    compare_configs(model.family, model.checkpoint.config, source.checkpoint.config, has_tower, findings)
    by_layer = defaultdict(list)
    for role in shapes:
        by_layer[role.layer or 0].append(role)
    rounded = _once_rounded(manifest)
    for layer in progress.track("Comparing", range(len(by_layer)), len(by_layer)):
        for role in by_layer[layer]:
            with findings.catching():
                _compare_weight(model, source, role, role.kind in rounded)
    _compare_passthrough(model, source, findings)
    compare_side_files(model, source, manifest, findings)


def _once_rounded(manifest: Manifest | None) -> frozenset[Kind]:
    """What may differ though it is unquantized: a decoded checkpoint equals its input, but not that one's source."""
    if not manifest or not manifest.is_rounded or manifest.expert_bits < UNQUANTIZED:
        return frozenset()
    return QUANTIZABLE_KINDS | (TABLE_KINDS if manifest.may_have_packed_tables else set())


def _compare_weight(model: Model, source: Model, role: Role, was_rounded: bool) -> None:
    found, wanted, scheme = model.weight(role), source.weight(role), model.stored(role).scheme
    limit = _error_limit(model, source, role, was_rounded)
    error = relative_error(found, wanted if limit else wanted.to(found.dtype))
    if error > limit and not (limit and plain_rounding_explains(error, wanted, scheme)):
        expected = f"at most {limit:g} is usual for {scheme}" if limit else "they should be equal"
        raise InputError(
            f"{model.module_name(role)} differs from the source's, by a relative squared error of "
            f"{error:.2g}; {expected}. Make it again, or check that this is its source."
        )


def _error_limit(model: Model, source: Model, role: Role, was_rounded: bool) -> float:
    scheme, before = model.stored(role).scheme, source.stored(role).scheme
    if scheme == PLAIN:
        may_differ = was_rounded and not before.format.is_coarse
        return LARGEST_ERROR[8 if role.kind is Kind.EMBEDDING else 2] if may_differ else 0
    if scheme.format.holds(scheme, before):
        return scheme.format.recode_error
    parts = (GATE, UP) if role.kind is Kind.EXPERT and role.part == DOWN else ()
    return largest_error(scheme, fed_by=(model.stored(role._replace(part=part)).scheme for part in parts))


def _compare_passthrough(model: Model, source: Model, findings: Findings) -> None:
    originals = {role: name for name, role in source.inventory.passthrough.items()}

    def is_kept(name: str, role: Role) -> bool:
        if source.adapter and source.adapter.changes(role):
            return torch.equal(
                found := model.passthrough_tensor(name), source.passthrough_tensor(originals[role]).to(found.dtype)
            )
        return are_equal(model.checkpoint.tensors[name], source.checkpoint.tensors[originals[role]])

    changed = [
        name for name, role in model.inventory.passthrough.items() if role not in originals or not is_kept(name, role)
    ]
    if changed:
        findings.problems.append(f"{with_count(changed)} differs from the source's, and should be equal.")


def compare_side_files(model: Model, source: Model, manifest: Manifest | None, findings: Findings) -> None:
    originals = SideFiles(source.checkpoint.folder, reserved=(CARD_FILE, PLAN_FILE, MEASUREMENT_FILE))
    for name in originals.kept:
        copy = model.checkpoint.folder / name
        if manifest and name in manifest.left_out:
            continue
        if not copy.is_file() or not filecmp.cmp(copy, originals.folder / name, shallow=False):
            fault = "differs from the source's" if copy.is_file() else "is missing"
            report = findings.warnings if name in _REWRITTEN_BY_TOOLS else findings.problems
            report.append(f"{name} {fault}. Copy it from {originals.folder}.")
