"""Fill in the manifest of a finished run."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from m3q import __version__
from m3q.configs.manifest import MANIFEST_FILE, Manifest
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
            **{key: values for key, values in reports[index].items() if values},
        }
        for index, widths in output.plan.layers.items()
    }
    left_out = dict(files_left_out)
    if scales := output.model.inventory.activation_scales:
        left_out[f"{scales[0]} and all like it, {len(scales)} tensors"] = "activations are not quantized"
    calibration = None
    if data := job.calibration:
        shape = dict(zip(("samples", "seq_len"), data.windows.shape, strict=True))
        calibration = {"digest": data.digest, "sources": list(data.sources), **shape, "counts": data.counts}
    return Manifest(
        source={
            "name": job.source.name,
            "revision": job.source.revision,
            "family": output.model.family.title,
            "total_bytes": output.model.checkpoint.total_bytes,
        },
        settings=job.settings,
        calibration=calibration,
        versions=_versions(),
        expert_bits=output.plan.expert_bits,
        stored_bits=output.stored_bits,
        total_bytes=output.total_bytes,
        layers=layers,
        left_out=left_out,
        files=sorted({*files, MANIFEST_FILE}),
    )


def _versions() -> dict[str, str]:
    versions = {"m3q": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers", "auto-round"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
