"""`m3q verify`: would vLLM serve this checkpoint as it was meant? It needs no GPU and no vLLM."""

from dataclasses import replace
from pathlib import Path

import torch

from m3q.checkpoint.ownership import changed_files, may_be_edited
from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.source import Source, as_read_for
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.convert.verify.findings import Findings
from m3q.convert.verify.source import compare_with_source
from m3q.convert.verify.structure import check_structure
from m3q.convert.verify.tokenizer import check_tokenizer
from m3q.convert.verify.values import check_values
from m3q.errors import InputError, OtherRuntimeError
from m3q.models.index import ModelIndex
from m3q.models.model import Model


@torch.no_grad()
def verify(name: str, source_name: str | None = None, *, headers_only: bool = False, progress: Progress) -> Findings:
    if headers_only and source_name:
        raise InputError("--source compares weights, and --headers-only reads none. Drop one of them.")
    try:
        checkpoint, findings = Source.locate(name), Findings()
    except OtherRuntimeError as error:
        return Findings([str(error)])
    source = Source.locate(source_name) if source_name else None
    if source:
        source = _as_it_was_read(checkpoint, source)
    if not headers_only:
        checkpoint.download()
    original = source and Model.load(source)

    with findings.catching():
        index = check_weights(checkpoint, findings, headers_only)
        check_tokenizer(checkpoint.folder, index.architecture.vocab_size, findings)
        manifest = Manifest.of(checkpoint.folder)
        if manifest and checkpoint.is_complete():
            _check_files(checkpoint.folder, manifest, findings, headers_only)
        if original and not index.inventory.problems:
            compare_with_source(Model.open(checkpoint.folder), original, manifest, findings, progress)
    return findings


def check_weights(checkpoint: Source, findings: Findings, headers_only: bool = False) -> ModelIndex:
    index = ModelIndex.open(checkpoint)
    check_structure(index, findings)
    if not headers_only:
        check_values(index, Checkpoint.open(checkpoint.folder), findings)
    return index


def _as_it_was_read(checkpoint: Source, source: Source) -> Source:
    """Attach any merged adapter to the source. A quantized source is refused if the conversion read its original."""
    try:
        ours, theirs = Manifest.of(checkpoint.folder), Manifest.of(source.folder)
    except InputError:
        return source  # the checks report it
    read = (ours.conversion or {}).get("from", {}) if ours else {}
    if (
        theirs
        and theirs.is_rounded
        and read
        and read.get("fingerprint") == theirs.source.get("fingerprint")
        and source.folder != checkpoint.folder
    ):
        raise InputError(
            f"{checkpoint.name} was made from the original of {source.name}. Give --source {read.get('name')}."
        )
    return as_read_for(ours, source)


def _check_files(folder: Path, manifest: Manifest, findings: Findings, headers_only: bool) -> None:
    lost = (name for name in manifest.files if not (folder / name).exists())
    for name in lost:
        report = findings.warnings if name.endswith(".md") else findings.problems
        report.append(f"{name} is missing, though m3q wrote it here. Copy it again.")
    wanted = {name: it for name, it in manifest.checksums.items() if not (headers_only and name.endswith("tensors"))}
    for name in changed_files(folder, replace(manifest, checksums=wanted)):
        if not may_be_edited(name, manifest):
            findings.problems.append(f"{name} is not what m3q wrote: its checksum differs. Copy or make it again.")
        elif name.endswith((".jinja", ".json")):
            findings.warnings.append(f"{name} was edited after m3q wrote it.")
