"""What `m3q quantize` will take on one GPU, at its default effort. All of it is an estimate."""

from collections.abc import Mapping
from typing import Any

from m3q.configs.effort import PRESETS, Effort
from m3q.configs.recipe import Engine
from m3q.configs.scheme import MXFP8, NVFP4, PLAIN, Number, Scheme
from m3q.models.inventory import quantization_section
from m3q.models.roles import DENSE_KINDS
from m3q.sizing.build import Build
from m3q.tuning.device import CUDA_OVERHEAD
from m3q.tuning.needs import Needs, stream_names

# From docs/benchmarks.md: an M3 layer on an H100 alone, and with its share of the start-up of a two-layer run.
_SECONDS_FOR_A_LAYER, _WEIGHTS_IN_THAT_LAYER = (24, 55), 128 * 3 * 6144 * 3072
_PASSES = 3
_SOURCE_SCHEMES = {"fp8": Scheme(8, 128, Number.BLOCK_FP8), "mxfp8": MXFP8}


def quantizing_needs(build: Build, config: Mapping[str, Any], source_bytes: int | None = None) -> dict[str, Any]:
    """Without `source_bytes`, the config is taken for the source's."""
    architecture, preset = build.model.architecture, PRESETS[Effort.STANDARD]
    streams, tokens = len(stream_names(preset, Engine.M3Q)), preset.samples * preset.seq_len
    needs = Needs(architecture, preset, Engine.M3Q, streams, tokens, itemsize=2)
    declared = quantization_section(config)
    scheme = _SOURCE_SCHEMES.get(str(declared.get("quant_method")), PLAIN)
    source = Build.uniform(
        build.model, NVFP4 if "moe_quant_algo" in declared else scheme, dict.fromkeys(DENSE_KINDS, scheme)
    )
    layers = architecture.expert_weights / _WEIGHTS_IN_THAT_LAYER
    return {
        "source_bytes": source_bytes or source.total_bytes,
        "read_bytes": _PASSES * (source_bytes or source.total_bytes),
        "disk_bytes": needs.disk(build.total_bytes, preset.measured_windows * preset.seq_len),
        "gpu_bytes": needs.working(needs.group_within(float("inf"))) + CUDA_OVERHEAD,
        "host_bytes": needs.host(build.total_bytes, beside_gpu=True),
        "seconds_range": [round(layers * seconds) for seconds in _SECONDS_FOR_A_LAYER],
    }
