"""Check a conversion before and after it is written, and record what it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from m3q.checkpoint.card import Serving
from m3q.checkpoint.side_files import MODELOPT_FILE
from m3q.checkpoint.source import Source
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.recipe import Target
from m3q.configs.stored import json_bytes, read_json
from m3q.convert.verify.findings import CONVERT, Findings
from m3q.convert.verify.run import check_weights
from m3q.convert.verify.structure import check_structure
from m3q.convert.verify.tokenizer import check_tokenizer
from m3q.convert.verify.values import check_values
from m3q.errors import CheckError, InputError
from m3q.models.dialects import modelopt
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.model import Model
from m3q.models.serve_options import serve_flags
from m3q.quantize.output import Output, OutputLayout, Report

OWN_FILES = (MODELOPT_FILE,)


def inherited_faults(output: Output, progress: Progress) -> list[str]:
    """List the source's tokenizer faults. Only the user can mend them, so they are said early and stop nothing."""
    findings, folder = Findings(), output.side_files.folder
    check_tokenizer(folder, output.index.architecture.vocab_size, findings)
    for problem in findings.problems:
        progress.say(f"warning: {problem}")
    return [problem.replace(str(folder), "the source") for problem in findings.problems]  # the card is public


def require_servable(
    layout: OutputLayout, target: Target, progress: Progress, kept_from: tuple[ModelIndex, Model] | None
) -> None:
    """Run `verify`'s checks on what is about to be written. `kept_from` is the source, if its codes are kept."""
    findings = Findings()
    check_structure(layout.index, findings)
    if kept_from:
        check_values(kept_from[0], kept_from[1].checkpoint, findings, will_be_recoded=True)
    if findings.problems:
        raise InputError(f"{target} cannot hold this checkpoint. {findings.problems[0].removesuffix(CONVERT)}")
    progress.say(f"Writing {layout.description}.")


def serve_flags_of(folder: Path, manifest: Manifest) -> list[str]:
    """Return a conversion's flags for `vllm serve`. Those in a manifest of version 1 lack the host and the context."""
    if manifest.checksums and manifest.conversion:
        return list(manifest.conversion["serve_flags"])
    return serve_flags(ModelIndex.open(Source(str(folder), folder)), None)


@dataclass(frozen=True)
class Converted:
    """A conversion whose shards are staged."""

    output: Output
    given: Manifest | None  # of the checkpoint that was named, which is not always the one that was read
    layout: OutputLayout
    reports: Sequence[Report] = ()  # the pipeline's, if it ran
    calibration: dict[str, Any] | None = None

    def publish(self, progress: Progress) -> Manifest:
        output, index = self.output, self.layout.index
        earlier = Manifest.of(output.source.folder)
        carried = None if self.reports else earlier  # how its values were made still holds
        layers = carried.layers if carried else {}
        reports = self.reports or [layers.get(str(layer), {}) for layer in range(index.architecture.layers)]
        manifest = output.complete(self.layout, self._own_files(), reports)
        findings, read = self._verified(), manifest.source

        description = self.layout.description
        if read["is_rounded"] and not index.is_coarse:
            description = f"{read['rounded_bits']:.3g}-bit values, decoded to a wider type that needs no plugin"
        flags, notes = (
            serve_flags(index, manifest.serving),
            self.layout.notes + findings.warnings + self._routing_note(),
        )
        manifest = replace(
            manifest,
            source=earlier.source if earlier and not output.source.adapter else read,
            calibration=carried.calibration if carried else self.calibration,
            left_out=(self.given.left_out if self.given else {}) | manifest.left_out,
            conversion={
                "from": read,
                "made_with": {**(carried.conversion or {}).get("made_with", {}), **carried.settings} if carried else {},
                "is_rounded": read["is_rounded"] or index.is_coarse,
                "quant_method": quantization_section(index.config).get("quant_method"),
                "description": description,
                "needs_plugin": bool(findings.plugin_reason),
                "serve_flags": flags,
                "notes": notes,
            },
        )
        return output.publish(
            manifest,
            Serving(description, flags, bool(findings.plugin_reason), bool(index.vision_tensors), notes=notes),
            progress,
        )

    def _own_files(self) -> dict[str, bytes]:
        section, path = quantization_section(self.layout.config), self.output.source.folder / MODELOPT_FILE
        if section.get("quant_method") != modelopt.NAME:
            return {}
        return {MODELOPT_FILE: json_bytes(modelopt.side_file(section, read_json(path) if path.is_file() else None))}

    def _verified(self) -> Findings:
        findings = Findings()
        with findings.catching():
            check_weights(Source.locate(str(self.output.work.staged)), findings)
        if findings.problems:
            heading = "The result fails `m3q verify`, so it was not published."
            raise CheckError("\n".join([heading, *findings.problems[:10]]))
        return findings

    def _routing_note(self) -> list[str]:
        keys = "routing_choices", "routing_changed"
        choices, changed = (sum(report.get(key, 0) for report in self.reports) for key in keys)
        if not choices:
            return []
        return [f"BF16 routers change {changed:,} of {choices:,} routing choices ({changed / choices:.3%})."]
