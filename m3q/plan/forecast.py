"""What `m3q quantize` will take on one GPU, at its default effort. All of it is an estimate."""

from typing import Any

from m3q.configs.effort import PRESETS, Effort
from m3q.configs.recipe import Engine
from m3q.sizing.build import Build
from m3q.tuning.device import CUDA_OVERHEAD
from m3q.tuning.needs import Needs, stream_names

# From docs/benchmarks.md: an M3 layer on an H100 alone, and with its share of the start-up of a two-layer run.
_SECONDS_FOR_A_LAYER, _WEIGHTS_IN_THAT_LAYER = (24, 55), 128 * 3 * 6144 * 3072
_PASSES = 3


def quantizing_needs(build: Build, source_bytes: int) -> dict[str, Any]:
    architecture, preset = build.model.architecture, PRESETS[Effort.STANDARD]
    streams, tokens = len(stream_names(preset, Engine.M3Q)), preset.samples * preset.seq_len
    needs = Needs(architecture, preset, Engine.M3Q, streams, tokens, itemsize=2)
    layers = architecture.expert_weights / _WEIGHTS_IN_THAT_LAYER
    return {
        "source_bytes": source_bytes,
        "read_bytes": _PASSES * source_bytes,
        "disk_bytes": needs.disk(build.total_bytes, preset.measured_windows * preset.seq_len),
        "gpu_bytes": needs.working(needs.group_within(float("inf"))) + CUDA_OVERHEAD,
        "host_bytes": needs.host(build.total_bytes, beside_gpu=True),
        "seconds_range": [round(layers * seconds) for seconds in _SECONDS_FOR_A_LAYER],
    }
