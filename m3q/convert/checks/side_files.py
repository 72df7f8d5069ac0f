"""Compare a checkpoint's side files, such as its tokenizer and templates, with its source's."""

import filecmp

from m3q.checkpoint.side_files import SideFiles
from m3q.configs.card import CARD_FILE
from m3q.configs.manifest import MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.convert.checks.findings import Findings
from m3q.models.model import Model

_REWRITTEN_BY_TOOLS = (".gitattributes",)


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
