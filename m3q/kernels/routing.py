"""The launches around the experts' products on a GPU. None of them waits for the host. See `routing.cu`."""

from typing import NamedTuple

import torch

from m3q.kernels.nvrtc import Argument, library
from m3q.models.activation import Activation

_THREADS = 256


class Tasks(NamedTuple):
    slots: torch.Tensor  # I32 [tasks × size], padded with the number of slots
    matrices: torch.Tensor  # I32 [tasks], and -1 past the last
    padded_count: torch.Tensor  # I32 [1]: how much of `slots` is filled in


def routing_arguments(ids: torch.Tensor, local_of: torch.Tensor) -> tuple[Argument, ...]:
    return ids, local_of, ids.itemsize // 4, len(local_of)


def empty_tasks(ids: torch.Tensor, matrices: int, size: int) -> Tasks:
    """Room for as many tasks of `size` slots as any routing can need."""
    capacity = min(ids.numel(), (ids.numel() + matrices * (size - 1)) // size)
    return Tasks(*(ids.new_empty(length, dtype=torch.int32) for length in (capacity * size, capacity, 1)))


def group_slots(ids: torch.Tensor, local_of: torch.Tensor, matrices: int, size: int, dtype: torch.dtype) -> Tasks:
    tasks = empty_tasks(ids, matrices, size)
    count, capacity = ids.numel(), len(tasks.matrices)
    threads = _THREADS if max(count, matrices) <= _THREADS else 1024
    kernels = library("routing.cu", ids.device, dtype)
    arguments = *routing_arguments(ids, local_of), count, size, capacity, *tasks
    kernels.launch("group_slots", (1, 1), threads, *arguments, overlaps=True)
    return tasks


def sum_slots(rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, local_of: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), vectors = ids.shape, rows.shape[1] // 8
    outputs, grid = rows.new_empty(tokens, rows.shape[1]), (tokens, -(-vectors // 128))
    kernels = library("routing.cu", rows.device, rows.dtype)
    arguments = *routing_arguments(ids, local_of), weights, top_k, rows, vectors, outputs
    kernels.launch("sum_slots", grid, 128, *arguments, overlaps=True)
    return outputs


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    pairs = gate_up.shape[1] // 4
    outputs, grid = gate_up.new_empty(len(gate_up), 2 * pairs), (len(gate_up), -(-pairs // _THREADS))
    kernels = library("routing.cu", gate_up.device, gate_up.dtype)
    kernels.launch("activate", grid, _THREADS, gate_up, pairs, *activation.numbers, outputs)
    return outputs
