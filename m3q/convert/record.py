"""Fill in the manifest of a conversion, carrying over what the input's manifest says of how it was made."""

from collections.abc import Mapping, Sequence
from typing import Any

from m3q.checkpoint.card import Serving
from m3q.configs.manifest import Manifest, library_versions
from m3q.convert.checks.findings import Findings
from m3q.convert.draft import Draft
from m3q.models.inventory import quantization_section
from m3q.sizing.command import serve_flags


def manifest_of(
    draft: Draft,
    findings: Findings,
    *,
    read_from: dict[str, Any],
    earlier: Manifest | None,
    was_rounded: bool,
    settings: dict[str, Any],
    serving: dict[str, Any] | None,
    calibration: dict[str, Any] | None,
    reports: Sequence[Mapping[str, Any]],
    left_out: Mapping[str, str],
    files: Sequence[str],
) -> Manifest:
    """`reports` are the tuner's, by layer, if it ran. `earlier` is the manifest of the checkpoint that was read."""
    survey, layers = draft.survey, {}
    for layer in survey.architecture.moe_layers:
        report = reports[layer] if reports else earlier.layers.get(str(layer), {}) if earlier else {}
        layers[str(layer)] = {**report, **survey.widths(layer)}
    notes = [*draft.notes, *findings.warnings]
    if choices := sum(report.get("routing_choices", 0) for report in reports):
        changed = sum(report.get("routing_changed", 0) for report in reports)
        notes.append(f"BF16 routers change {changed:,} of {choices:,} routing choices ({changed / choices:.3%}).")
    description = draft.why
    if (bits := read_from["rounded_bits"]) and not survey.is_coarse:
        description = f"{bits:.3g}-bit values, decoded to a wider type that transformers and vLLM load with no plugin"
    made_with = (
        {} if not earlier or reports else {**(earlier.conversion or {}).get("made_with", {}), **earlier.settings}
    )
    return Manifest(
        source=earlier.source if earlier else read_from,
        settings=settings,
        calibration=earlier.calibration if earlier and not reports else calibration,
        versions=library_versions(),
        expert_bits=survey.expert_bits,
        stored_bits=survey.stored_bits,
        total_bytes=survey.total_bytes,
        layers=layers,
        left_out={**left_out, **draft.left_out},
        files=list(files),
        serving=serving,
        conversion={
            "from": read_from,
            "made_with": made_with,
            "is_rounded": was_rounded or survey.is_coarse,
            "quant_method": quantization_section(draft.config).get("quant_method"),
            "description": description,
            "needs_plugin": bool(findings.plugin_reason),
            "serve_flags": serve_flags(survey, serving),
            "notes": notes,
        },
    )


def serving_of(manifest: Manifest) -> Serving:
    found = manifest.conversion or {}
    return Serving(found["description"], found["serve_flags"], found["needs_plugin"], notes=found["notes"])
