"""Refuse weights of a size that no trained model has, as when an export lost or misapplied its scales.

Such a fault spoils a whole matrix, so a few short runs of each one show it. An outlier row or weight does not count.
"""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from m3q.checkpoint.reader import Checkpoint
from m3q.errors import InputError, with_count
from m3q.formats.base import DTYPES, Sampler
from m3q.formats.faults import LARGEST_WEIGHT
from m3q.formats.table import PLAIN
from m3q.models.index import Inventory, StoredWeight, members_of
from m3q.models.roles import Kind, Role

# A matrix's typical size is the median, over rows, of their mean magnitude. Trained ones lie near 0.02, and FP8
# codes without their scales near 80.
_LARGEST_TYPICAL = 10.0
_LARGEST_BESIDE_PEERS, _PEER_RATIO = 1.0, 50  # a smaller size counts too, if it is so many times its peers'
_SMALLEST_TYPICAL = 2e-5  # for the largest of a layer's experts: single dead ones do occur
_LARGEST_GAIN = 65504.0  # of a norm; granite's reach 64

_RUNS, _RUN_WIDTH = 3, 128
_BATCH, _READERS = 512, 8  # a cold disk answers several small reads at once
_WAY_OUT = "Its scales were probably lost or misapplied in an export. Start from the publisher's own checkpoint."


class _Size(NamedTuple):
    role: Role
    name: str
    typical: float
    is_bare_codes: bool


def require_plausible(weight: torch.Tensor, peak: float, role: Role, name: str) -> None:
    """Refuse a weight of an absurd size. It has been decoded whole, and its largest magnitude is `peak`."""
    if role.kind is Kind.ROUTER and role.part == "bias":  # only differences count, and a huge one disables an expert
        return
    if weight.ndim > 1 and peak > _LARGEST_TYPICAL:
        typical = weight.abs().mean(-1, dtype=torch.float32).median().item()
        if typical > _LARGEST_TYPICAL:
            raise InputError(_absurd(name, typical))
    if peak > (LARGEST_WEIGHT if weight.ndim > 1 else _LARGEST_GAIN):
        raise InputError(
            f"{name} holds a weight of {peak:.3g}, an absurd size that no trained model has. "
            "The checkpoint is damaged: download or make it again."
        )


def sampled_faults(checkpoint: Checkpoint, inventory: Inventory, experts: int) -> list[str]:
    """Find absurd weights in a sample of every local matrix. NaN is left to the checks that read whole tensors."""
    with ThreadPoolExecutor(_READERS) as pool:
        batches = pool.map(partial(_sizes, checkpoint, experts), _batches(checkpoint, inventory))
        sizes = sorted((size for batch in batches for size in batch), key=lambda size: size.name)
    peers, layers = defaultdict(list), defaultdict(list)
    for size in sizes:
        peers[size.role.kind, size.role.part].append(size.typical)
        if size.role.kind is Kind.EXPERT:
            layers[size.role.layer, size.role.part].append(size)
    limits = {
        kind: min(
            max(_PEER_RATIO * (statistics.median_low(found) or math.inf), _LARGEST_BESIDE_PEERS), _LARGEST_TYPICAL
        )
        for kind, found in peers.items()
    }
    large = [size for size in sizes if size.is_bare_codes or size.typical > limits[size.role.kind, size.role.part]]
    small = [
        size for layer in layers.values() if 0 < max(s.typical for s in layer) < _SMALLEST_TYPICAL for size in layer
    ]
    return [_absurd(with_count([size.name for size in found]), found[0].typical) for found in (large, small) if found]


def _absurd(name: str, typical: float) -> str:
    return (
        f"{name} has weights of an absurd size: typically {typical:.2g}, where trained ones are near 0.02. {_WAY_OUT}"
    )


def _batches(checkpoint: Checkpoint, inventory: Inventory) -> Iterator[list[tuple[Role, StoredWeight]]]:
    """Group the matrices that are stored alike, and so can be decoded as one."""
    tensors, is_here = checkpoint.tensors, cache(Path.exists)
    weights = list(inventory.weights.items())
    for name, role in inventory.passthrough.items():
        if (
            role.kind is Kind.VISION
            and PLAIN.format.claims({"weight": (spec := tensors[name].spec)})
            and len(spec.shape) == 2
        ):
            weights.append((role, StoredWeight(name, spec.shape, PLAIN, {"weight": name}, {})))
    alike = defaultdict(list)
    for role, stored in weights:
        found = [tensors[stored.tensors[suffix]] for suffix in sorted(stored.tensors)]
        is_matrix = len(stored.shape) > 1 and stored.shape[-1] >= 32 and all(stored.shape)
        if is_matrix and all(is_here(tensor.shard) for tensor in found):
            layout = (*sorted(stored.tensors), *(tensor.spec for tensor in found))
            alike[role.kind, role.part, stored.shape, layout].append((role, stored))
    for group in alike.values():
        yield from (group[start : start + _BATCH] for start in range(0, len(group), _BATCH))


def _sizes(checkpoint: Checkpoint, experts: int, batch: list[tuple[Role, StoredWeight]]) -> list[_Size]:
    """Estimate the typical magnitude of each matrix in each weight: a stack of experts may have a single bad one."""
    role, first = batch[0]
    members = members_of(role, experts)
    rows, columns = math.prod(first.shape[:-1]), first.shape[-1]
    width, count = min(_RUN_WIDTH, columns // 32 * 32), _RUNS * len(members)
    places = [(run + 0.5) / count for run in range(count)]
    spots = [(int(place * rows), int(place * len(members) % 1 * (columns // width)) * width) for place in places]
    sampler = Sampler((rows, columns), spots, width, partial(_read_runs, checkpoint, [stored for _, stored in batch]))

    if (values := first.format.sample(sampler, first.scheme)) is None:
        return []
    values = values.float().nan_to_num_(0, 0, 0).reshape(len(batch) * len(members), _RUNS, -1)
    typical = values.abs().mean(-1).median(-1).values
    # Integer and FP4 codes are small numbers, which only their coarse steps give away.
    low, high = values.flatten(1).aminmax(dim=1)
    is_bare_codes = ((2 * values).frac() == 0).flatten(1).all(1) & (low < 0) & (high > 0)
    matrices = (
        (role, stored.module if member.expert == role.expert else f"{stored.module} (expert {member.expert})")
        for role, stored in batch
        for member in members_of(role, experts)
    )
    found = zip(matrices, typical.tolist(), is_bare_codes.tolist(), strict=True)
    return [_Size(*matrix, size, is_bare) for matrix, size, is_bare in found]


def _read_runs(
    checkpoint: Checkpoint, weights: list[StoredWeight], suffix: str, starts: Sequence[int], count: int
) -> torch.Tensor:
    tensors = [checkpoint.tensors[stored.tensors[suffix]] for stored in weights]
    dtype, last = DTYPES[tensors[0].spec.dtype], math.prod(tensors[0].spec.shape) - count
    offsets, size = [min(start, last) * dtype.itemsize for start in starts], count * dtype.itemsize
    data = bytearray()
    with ExitStack() as stack:
        opened = cache(lambda shard: stack.enter_context(shard.open("rb", buffering=0)).fileno())
        for tensor in tensors:
            file = opened(tensor.shard)
            for offset in offsets:
                if len(run := os.pread(file, size, tensor.offset + offset)) < size:
                    raise InputError(f"{tensor.shard} was cut short while in use. Restore it and run again.")
                data += run
    return torch.frombuffer(data, dtype=torch.uint8).view(dtype).view(-1, count)
