"""Which layers stay in memory, and on which device. The rest are read again for every pass."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch

from m3q.configs.scheme import Number
from m3q.models.roles import Kind
from m3q.models.stream import compute_dtype
from m3q.models.survey import Survey

_USABLE = 0.85  # of free memory; the rest is for activations, and for loading a layer
_MOST_FOR_WEIGHTS = 0.9  # of that; the rest is for keys and values


@dataclass(frozen=True)
class Placement:
    main: torch.device  # it has the head, and runs the layers that are not held
    held: dict[int, torch.device]
    is_packed: bool
    streamed_bytes: int  # read for each pass
    cache_tokens: int


def free_memory(main: torch.device, every_gpu: bool) -> dict[torch.device, int]:
    if main.type == "cpu":
        return {main: psutil.virtual_memory().available}
    devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())] if every_gpu else [main]
    return {device: torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) for device in devices}


def place(survey: Survey, free: Mapping[torch.device, int]) -> Placement:
    """The first device is the main one."""
    main, architecture = next(iter(free)), survey.architecture
    itemsize = compute_dtype(main).itemsize
    room = {device: int(_USABLE * size) for device, size in free.items()}
    room[main] -= architecture.vocab_size * architecture.hidden_size * itemsize
    # A CPU's kernel decodes a matrix for every product, so where there is room that is done once instead.
    sizes = _layer_bytes(survey, itemsize, is_packed=False)
    is_packed = main.type == "cuda" or sizes.total() > _MOST_FOR_WEIGHTS * room[main]
    sizes = _layer_bytes(survey, itemsize, is_packed)
    held = _spread(sizes, room)

    token_bytes: Counter[torch.device] = Counter()
    for layer, size in sizes.items():
        token_bytes[held.get(layer, main)] += sum(architecture.cached_numbers(layer)) * itemsize
        room[held.get(layer, main)] -= size * (layer in held)
    stored = ((role.layer, weight) for role, weight in survey.inventory.weights.items() if role.layer is not None)
    streamed = sum(survey.bytes_of(weight) for layer, weight in stored if layer not in held)
    return Placement(main, held, is_packed, streamed, min(room[device] // size for device, size in token_bytes.items()))


def _layer_bytes(survey: Survey, itemsize: int, is_packed: bool) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for role, stored in survey.inventory.weights.items():
        if role.layer is not None:
            stays_packed = is_packed and stored.scheme.number is Number.INTEGER and role.kind is not Kind.INDEXER
            sizes[role.layer] += survey.bytes_of(stored) if stays_packed else math.prod(stored.shape) * itemsize
    return sizes


def _spread(sizes: Counter[int], room: Mapping[torch.device, int]) -> dict[int, torch.device]:
    from accelerate import infer_auto_device_map

    stand_in = torch.nn.ModuleList(torch.nn.Module() for _ in sizes)
    for layer, module in enumerate(stand_in):
        module.register_buffer("weights", torch.empty(sizes[layer], dtype=torch.uint8, device="meta"))
    # An even share, so that every device keeps room for its layers' keys and values.
    share = sizes.total() // len(room) + 2 * max(sizes.values())
    by_key = {device.index if device.type == "cuda" else "cpu": device for device in room}
    limits = {key: max(min(int(_MOST_FOR_WEIGHTS * room[device]), share), 0) for key, device in by_key.items()}
    found = infer_auto_device_map(stand_in, limits, clean_result=False, offload_buffers=True)
    return {int(name.partition(".")[0]): by_key[key] for name, key in found.items() if key in by_key}
