"""Compare a checkpoint's tokenizer, templates and other side files with its source's."""

import filecmp
from pathlib import Path
from typing import Any

from m3q.checkpoint.side_files import SideFiles, is_setting
from m3q.checkpoint.source import Source
from m3q.configs.card import CARD_FILE
from m3q.configs.manifest import MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.convert.verify.findings import Findings
from m3q.errors import InputError
from m3q.models.tokenizer import load_tokenizer

_REWRITTEN_BY_TOOLS = (".gitattributes",)
_TOKENIZER_FILES = ("tokenizer", "vocab.", "merges.", "added_tokens.", "special_tokens_map.", "chat_template.")
_PROBE = "It's  12345.67 °C:\n\n\tdon't_parse(naïve, 你好)!  "  # where splitting rules differ


def compare_side_files(folder: Path, source: Path, manifest: Manifest | None, findings: Findings) -> None:
    """m3q copies these byte for byte. Other tools save the tokenizer and the configs anew, and leave out the rest."""
    faults = {}
    for name in SideFiles(source, reserved=(CARD_FILE, PLAN_FILE, MEASUREMENT_FILE)).kept:
        copy = folder / name
        is_same = copy.is_file() and filecmp.cmp(copy, source / name, shallow=False)
        if not is_same and not (manifest and name in manifest.left_out):
            faults[name] = "differs from the source's" if copy.is_file() else "is missing"
    resaved = [name for name in faults if name.startswith(_TOKENIZER_FILES)]
    if not manifest and resaved and _tokenize_alike(folder, source):
        faults = {name: fault for name, fault in faults.items() if name not in resaved}
    for name, fault in faults.items():
        is_needed = name in resaved or (is_setting(name) and not (folder / name).is_file())
        is_problem = name not in _REWRITTEN_BY_TOOLS if manifest else is_needed
        (findings.problems if is_problem else findings.warnings).append(f"{name} {fault}. Copy it from {source}.")


def _tokenize_alike(first: Path, second: Path) -> bool:
    def behaviour(folder: Path) -> tuple[Any, ...]:
        tokenizer = load_tokenizer(Source(str(folder), folder))
        model = tokenizer.backend_tokenizer.model.__getstate__() if tokenizer.is_fast else None
        marks = tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template
        return tokenizer.get_vocab(), model, tokenizer(_PROBE)["input_ids"], marks

    try:
        return behaviour(first) == behaviour(second)
    except InputError:
        return False
