"""Calibrate the scales of an FP8 KV cache: one for a layer's keys, and one for its values."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch

from m3q.checkpoint.header import read_header
from m3q.checkpoint.writer import Entry
from m3q.errors import InputError
from m3q.formats.base import TensorSpec
from m3q.formats.kv_cache import CALIBRATED_SCALES, cache_scale
from m3q.models.architecture import Architecture
from m3q.models.index import split_name
from m3q.models.layer import Layer
from m3q.models.roles import Kind, Role
from m3q.quantize.output import OutputLayout


def scaled_layers(architecture: Architecture) -> tuple[int, ...]:
    """The layers for which vLLM loads scales. Its sparse attention has no parameters for them."""
    sparse = architecture.indexer.layers if architecture.indexer else ()
    return tuple(index for index in range(architecture.layers) if index not in sparse)


def with_cache_scales(
    layout: OutputLayout, layers: Iterable[int], module_name: Callable[[Role], str], *, under_projections: bool = False
) -> OutputLayout:
    """Announce these layers' scales: `self_attn.k_scale`, or else ModelOpt's `self_attn.k_proj.k_scale`."""

    def name(layer: int, part: str, suffix: str) -> str:
        projection = module_name(Role(Kind.ATTENTION, part, layer))
        return f"{projection if under_projections else projection.rpartition('.')[0]}.{suffix}"

    names = {layer: [name(layer, *each) for each in CALIBRATED_SCALES.items()] for layer in layers}
    entry = Entry(TensorSpec("F32", (1,)))
    shards = [
        replace(shard, entries={**shard.entries, **dict.fromkeys(names.get(layer, ()), entry)})
        for layer, shard in enumerate(layout.shards, -1)
    ]
    return replace(layout, shards=shards, cache_scales=names)


def lacks_cache_scales(shard: Path) -> bool:
    """Whether a layer's shard is there, and has no scales."""
    try:
        return not any(split_name(name)[1] in CALIBRATED_SCALES.values() for name in read_header(shard))
    except InputError:
        return False


def measure_cache_scales(layer: Layer, hidden: torch.Tensor) -> list[torch.Tensor]:
    """Return the scales of the keys and of the values, given the layer's input.

    Keys are taken before RoPE, so that their scale holds at positions beyond the windows too.
    """
    attention, peaks = layer.module.get_submodule("self_attn"), torch.zeros(2, device=layer.device)
    key_norm = getattr(attention, "k_norm", None)
    for batch in layer.batches(hidden):
        inputs = layer.module.get_submodule("input_layernorm")(batch)
        keys, values = (layer.dense_linears[Role(Kind.ATTENTION, it, layer.index)](inputs) for it in CALIBRATED_SCALES)
        if key_norm:  # over each head, or over all of them
            keys = key_norm(keys.unflatten(-1, (-1, len(key_norm.weight))))
        peaks = peaks.maximum(torch.stack([keys.abs().amax(), values.abs().amax()]))
    return list(map(cache_scale, torch.stack(layer.ranks.all_gather_object(peaks.cpu())).amax(0)))
