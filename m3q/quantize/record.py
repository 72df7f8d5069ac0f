"""Fill in the manifest of a finished run."""

from collections.abc import Mapping, Sequence
from typing import Any

from m3q.checkpoint.card import Serving
from m3q.configs.manifest import Manifest, library_versions
from m3q.configs.measurement import LayerCosts
from m3q.models.provenance import describe_source
from m3q.models.served import naming_faults
from m3q.models.survey import Survey
from m3q.quantize.job import Job
from m3q.quantize.output import Output
from m3q.sizing.command import serve_flags


def manifest_of(
    job: Job,
    output: Output,
    costs: Mapping[int, LayerCosts] | None,
    reports: Sequence[Mapping[str, Any]],
    files: Sequence[str],
) -> Manifest:
    layers = {
        str(index): {
            "gate_up_bits": list(widths.gate_up),
            "down_bits": list(widths.down),
            **({"tokens": costs[index].tokens} if costs else {}),  # the tuner's count replaces this, if it made one
            **reports[index],
        }
        for index, widths in output.plan.layers.items()
    }
    return Manifest(
        source=describe_source(job.tuning.source, job.survey, job.identity),
        settings=job.settings,
        calibration=job.tuning.describe_calibration(),
        versions=library_versions(),
        expert_bits=output.plan.expert_bits,
        stored_bits=output.stored_bits,
        total_bytes=output.total_bytes,
        layers=layers,
        left_out=output.model.inventory.left_out(output.model.inventory.activation_scales),
        files=list(files),
        serving=job.problem.serving,
    )


def serving_of(survey: Survey, manifest: Manifest) -> Serving:
    """The output has the source's names and config, which are not always those that vLLM reads."""
    serving = survey.family.serving
    is_official = serving.official_config(survey.config) == survey.config
    needs_converting = not is_official or bool(naming_faults(survey.family, survey.inventory))
    description = "integers in AutoRound's packing, with a bit width for each expert"
    return Serving(description, serve_flags(survey, manifest.serving), True, needs_converting)
