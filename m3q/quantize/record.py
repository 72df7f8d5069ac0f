"""Fill in the manifest of a finished run."""

from collections.abc import Mapping, Sequence
from typing import Any

from m3q.configs.manifest import MANIFEST_FILE, Manifest, library_versions
from m3q.configs.measurement import LayerCosts
from m3q.quantize.job import Job
from m3q.quantize.output import Output


def manifest_of(
    job: Job,
    output: Output,
    costs: Mapping[int, LayerCosts] | None,
    reports: Sequence[Mapping[str, Any]],
    files_left_out: Mapping[str, str],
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
        source=output.model.describe(job.tuning.source, job.settings["source"]),
        settings=job.settings,
        calibration=job.tuning.describe_calibration(),
        versions=library_versions(),
        expert_bits=output.plan.expert_bits,
        stored_bits=output.stored_bits,
        total_bytes=output.total_bytes,
        layers=layers,
        left_out={**files_left_out, **output.model.inventory.left_out(output.model.inventory.activation_scales)},
        files=sorted({*files, MANIFEST_FILE}),
        serving=job.problem.serving,
    )
