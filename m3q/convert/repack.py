"""Cut one matrix out of a stored weight, and put it in another scheme if need be. No value changes."""

import math
from dataclasses import replace
from functools import partial

import torch

from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.reader import LazyParts
from m3q.checkpoint.writer import Entry
from m3q.errors import InputError
from m3q.formats.base import Scheme, TensorSpec
from m3q.formats.kv_cache import CACHE_SUFFIXES
from m3q.formats.table import plugin_formats
from m3q.models.index import StoredWeight, members_of
from m3q.models.model import Model
from m3q.models.roles import Role


def copied(model: Model, role: Role) -> dict[str, Entry]:
    """The matrix's parts and activation scales, by suffix, as runs of the source's bytes where they are such."""
    stored, count, rows = _position(model, role)
    shape, tensors = model.shape(role), model.checkpoint.tensors
    found = {suffix: _as_served(tensors[name]) for suffix, name in stored.tensors.items()}
    if count > 1 and rows.stop % stored.format.block(stored.scheme)[0] and len(stored.shape) == 2:
        raise InputError(
            f"{stored.module} has a block of scales across gate and up. Use --target bf16, nvfp4 or mxfp4."
        )
    entries = {suffix: Entry.copy_of(_as_served(tensors[name])) for suffix, name in stored.activation_scales.items()}
    for suffix, spec in stored.format.layout(shape, stored.scheme, {key: it.spec for key, it in found.items()}).items():
        tensor, size = found[suffix], math.prod(spec.shape)
        if count == 1:
            entries[suffix] = Entry.copy_of(tensor)
        elif stored.format.axes(suffix)[0] == 0 and math.prod(tensor.spec.shape) == count * size:
            entries[suffix] = Entry.copy_of(tensor.part(rows.start // shape[0] * size, spec.shape))
        else:
            entries[suffix] = Entry(spec, partial(_shard, model, stored, rows, suffix))
    return entries


def recoded(model: Model, role: Role, scheme: Scheme) -> dict[str, Entry]:
    """The matrix's parts in a scheme that holds its values, and the activation scales that it can use, by suffix."""
    stored, count, rows = _position(model, role)
    shape, tensors = model.shape(role), model.checkpoint.tensors
    entries = {suffix: Entry.copy_of(tensors[name]) for suffix, name in kept_scales(stored).items()}

    def first_byte(suffix: str) -> int | None:
        if not (tensor := tensors[stored.tensors[suffix]]).shard.exists():  # a layout can be made from headers alone
            return None
        with tensor.opened() as file:
            return file.read(1)[0]

    def recode(suffix: str) -> torch.Tensor:
        parts = LazyParts(stored.tensors, partial(_shard, model, stored, rows))
        return scheme.format.recode(suffix, parts, shape, scheme, stored.scheme)

    is_same = count == 1 and scheme == stored.scheme and not stored.format.needs_recoding(first_byte, scheme)
    layout, scales = scheme.layout(shape), _as_served(tensors[stored.tensors[stored.format.suffixes[1]]]).spec
    layout[scheme.format.suffixes[1]] = replace(layout[scheme.format.suffixes[1]], dtype=scales.dtype)
    for suffix, spec in layout.items():
        tensor = tensors.get(stored.tensors.get(suffix, "")) if is_same else None
        entries[suffix] = Entry(spec, tensor if tensor and tensor.spec == spec else partial(recode, suffix))
    return entries


def kept_scales(stored: StoredWeight) -> dict[str, str]:
    """The activation scales that `recoded` keeps. The plugin's formats round no inputs, so only the cache's."""
    keeps_all = stored.format not in plugin_formats().values()
    return {suffix: name for suffix, name in stored.activation_scales.items() if keeps_all or suffix in CACHE_SUFFIXES}


def _position(model: Model, role: Role) -> tuple[StoredWeight, int, slice]:
    """The weight that holds the matrix, how many matrices it holds, and this one's rows in it."""
    holder = model.inventory.holder(role) or role
    members = [role] if holder == role else members_of(holder, model.architecture.experts)
    height, place = model.shape(role)[0], members.index(role)
    return model.inventory.weights[holder], len(members), slice(place * height, (place + 1) * height)


def _shard(model: Model, stored: StoredWeight, rows: slice, suffix: str) -> torch.Tensor:
    return stored.format.shard(suffix, model.checkpoint.read(stored.tensors[suffix]), stored.shape, rows)


def _as_served(tensor: StoredTensor) -> StoredTensor:
    """The same bytes, under the type that vLLM holds them in."""
    return replace(tensor, spec=TensorSpec("U8", tensor.spec.shape)) if tensor.spec.dtype == "F8_E8M0" else tensor
