"""Cut one matrix out of a stored weight, and lay its codes out anew. No value changes."""

import math
from dataclasses import replace
from functools import partial

import torch

from m3q.checkpoint.shards import Entry
from m3q.configs.scheme import Scheme
from m3q.errors import InputError
from m3q.formats import bitstream, gptq, pack_quantized
from m3q.formats.spec import Shape, TensorSpec
from m3q.formats.table import CACHE_SUFFIXES
from m3q.models.inventory import StoredWeight, members_of
from m3q.models.model import Model
from m3q.models.roles import Role


def _position(model: Model, role: Role) -> tuple[StoredWeight, int, int]:
    """The weight that holds the matrix, the matrix's place in it, and how many it holds."""
    holder = model.inventory.holder(role) or role
    members = [role] if holder == role else members_of(holder, model.architecture.experts)
    return model.inventory.weights[holder], members.index(role), len(members)


def _shape_entry(shape: Shape) -> Entry:
    return Entry(pack_quantized.SHAPE_SPEC, partial(torch.tensor, shape))


def rows_of(model: Model, role: Role) -> dict[str, Entry]:
    """By suffix, for every format that keeps a matrix's rows together: its share of each tensor is a run of bytes."""
    stored, place, count = _position(model, role)
    entries = {}
    for suffix, name in {**stored.tensors, **stored.activation_scales}.items():
        tensor = model.checkpoint.tensors[name]
        if tensor.spec.dtype == "F8_E8M0":  # the same bytes, under the type that vLLM holds them in
            tensor = replace(tensor, spec=TensorSpec("U8", tensor.spec.shape))
        if count > 1 and suffix == "weight_shape":
            entries[suffix] = _shape_entry(model.shape(role))
        elif count > 1 and len(tensor.spec.shape) > 1:
            rows, uneven = divmod(math.prod(tensor.spec.shape[:-1]), count)
            if uneven:
                raise InputError(f"{name} has a block of scales across gate and up. Use --target bf16, nvfp4 or mxfp4.")
            columns = tensor.spec.shape[-1]
            entries[suffix] = Entry.copy_of(tensor.part(place * rows * columns, (rows, columns)))
        else:
            entries[suffix] = Entry.copy_of(tensor)
    return entries


def repacked(model: Model, role: Role, scheme: Scheme, *, transposed: bool) -> dict[str, Entry]:
    """By suffix, for a symmetric GPTQ matrix: as `pack-quantized` if transposed, or else as GPTQ again.

    `scheme` may have more bits or smaller groups than the matrix, so that it can be fused with another.
    """
    stored, place, count = _position(model, role)
    shape, tensors = model.shape(role), model.checkpoint.tensors
    cache_scales = {
        suffix: Entry.copy_of(tensors[name])
        for suffix, name in stored.activation_scales.items()
        if suffix in CACHE_SUFFIXES
    }
    if count == 1 and scheme == stored.scheme and not transposed and not _has_unshifted_zeros(model, stored):
        copies = {suffix: Entry.copy_of(tensors[stored.tensors[suffix]]) for suffix in gptq.layout(shape, scheme)}
        return copies | cache_scales

    def columns(suffix: str) -> torch.Tensor:
        return model.checkpoint.read(stored.tensors[suffix]).chunk(count, dim=1)[place]

    def words() -> torch.Tensor:
        if (bits := stored.scheme.bits) == scheme.bits:
            return columns("qweight")
        codes = bitstream.unpack(columns("qweight").T, bits) + (2 ** (scheme.bits - 1) - 2 ** (bits - 1))
        return bitstream.pack(codes, scheme.bits).T

    def scales() -> torch.Tensor:
        repeats = stored.scheme.group_size // scheme.group_size
        return columns("scales").repeat_interleave(repeats, dim=0) if repeats > 1 else columns("scales")

    if transposed:
        specs = pack_quantized.layout(shape, scheme)
        contents = {"weight_packed": lambda: words().T, "weight_scale": lambda: scales().T}
        entries = {suffix: Entry(specs[suffix], make) for suffix, make in contents.items()}
        return entries | {"weight_shape": _shape_entry(shape)} | cache_scales
    makers = {"qweight": words, "scales": scales, "qzeros": lambda: gptq.symmetric_zeros(shape, scheme)}
    return {suffix: Entry(spec, makers[suffix]) for suffix, spec in gptq.layout(shape, scheme).items()} | cache_scales


def _has_unshifted_zeros(model: Model, stored: StoredWeight) -> bool:
    zeros = model.checkpoint.tensors[stored.tensors["qzeros"]]
    if not zeros.shard.exists():  # a draft can be made from headers alone
        return False
    with zeros.opened() as file:
        return gptq.starts_unshifted(file.read(1)[0], stored.scheme.bits)
