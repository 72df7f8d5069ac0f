"""What ranks do together. Every rank must make the same calls in the same order; alone, each call costs nothing."""

import os
import socket
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from m3q.errors import RunError

# Ranks wait for hours while the leader downloads. The heartbeat, and not this, finds a rank that is gone.
ENDLESS = timedelta(days=30)
_NCCL_TIMEOUT = timedelta(minutes=5)  # all ranks have met by then, so only a broken link takes so long
_NO_NCCL = "M3Q_NO_NCCL"

T = TypeVar("T")


class RankLost(RunError):
    """A call failed because another rank is gone."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # the ranks on this machine, this one included
    has_fixed_shares: bool = False  # which lets a rank fetch its experts before the routing is known
    nccl: Any = None  # for tensors on GPUs; all else goes through gloo

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which alone reads and writes the output folder."""
        return self.rank == 0

    def on(self, device: torch.device) -> "ProcessGroup":
        """NCCL needs a GPU for each rank. Ranks that share one stay with gloo."""
        if self.world_size == 1 or device.type != "cuda":
            return self
        card = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
        cards = self.all_gather_object(None if os.environ.get(_NO_NCCL) == "1" else card)
        if None in cards or len(set(cards)) < self.world_size:
            return self
        with self._together():
            ranks = replace(self, nccl=dist.new_group(backend="nccl", timeout=_NCCL_TIMEOUT))
        ranks.all_reduce(
            torch.ones(1, device=device)
        ).item()  # NCCL starts lazily, and a fault must show before the work
        return ranks

    def deal(self, loads: Sequence[int]) -> list[int]:
        """Return this rank's share of the items, balanced by load: dealt back and forth from the heaviest."""
        items = range(len(loads))
        if self.world_size == 1:
            return list(items)
        if self.has_fixed_shares:  # shards are in the order of their names, and neighbours come in one request
            return sorted(items, key=str)[self.rows(len(loads))]
        seats = self.rank, 2 * self.world_size - 1 - self.rank
        order = sorted(items, key=lambda item: -loads[item])
        return [item for place, item in enumerate(order) if place % (2 * self.world_size) in seats]

    def rows(self, count: int, rank: int | None = None) -> slice:
        """Return a rank's contiguous share of `count` rows. Rank 0's is never empty."""
        rank = self.rank if rank is None else rank
        return slice(*(-(-count * bound // self.world_size) for bound in (rank, rank + 1)))

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.rows(len(tensor))]

    def all_gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give every rank the rows that the others own, in place."""
        for rank in range(self.world_size):
            self._broadcast(tensor[self.rows(len(tensor), rank)], rank)
        return tensor

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the tensor over all ranks, in place."""
        if self.world_size > 1:
            with self._together():
                dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    @contextmanager
    def adding_to(self, tensor: torch.Tensor | None) -> Iterator[None]:
        """Let each rank add its own terms to a replicated tensor, and all-reduce it at the end."""
        if tensor is not None and not self.is_leader:
            tensor.zero_()
        yield
        if tensor is not None:
            self.all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield each rank's tensor in turn. Their shapes may differ."""
        for rank, shape in enumerate(self.all_gather_object(tensor.shape)):
            with self._together():
                held = tensor.contiguous() if rank == self.rank else tensor.new_empty(shape)
            yield self._broadcast(held, rank)

    def all_gather_object(self, value: T) -> list[T]:
        """Gather a small picklable value from each rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._together():
                dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, ask: Callable[[], T]) -> T:
        """Call `ask` on rank 0 only, and return its result on every rank."""
        values: list[Any] = [ask() if self.is_leader else None]
        if self.world_size > 1:
            with self._together():
                dist.broadcast_object_list(values, 0)
        return values[0]

    def broadcast_tensor(self, load: Callable[[], torch.Tensor], device: torch.device) -> torch.Tensor:
        tensor = load() if self.is_leader else torch.empty(0)
        shape, dtype = self.broadcast_object(lambda: (tensor.shape, tensor.dtype))
        return self._broadcast(tensor if self.is_leader else torch.empty(shape, dtype=dtype, device=device), 0)

    def gather_tensors(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Gather all ranks' host tensors on rank 0. Where names repeat, rank 0's own are kept."""
        found = dict(tensors)
        listed = self.all_gather_object({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        with self._together():
            transfers = []
            for rank in range(1, self.world_size) if self.is_leader else (self.rank,):
                for tag, name in enumerate(name for name in listed[rank] if name not in listed[0]):
                    if self.is_leader:
                        found[name] = torch.empty(listed[rank][name][0], dtype=listed[rank][name][1])
                        transfers.append(dist.irecv(found[name], rank, tag=tag))
                    else:
                        found[name] = found[name].contiguous()
                        transfers.append(dist.isend(found[name], 0, tag=tag))
            for transfer in filter(None, transfers):
                transfer.wait()
        return found

    def _broadcast(self, tensor: torch.Tensor, owner: int) -> torch.Tensor:
        if self.world_size > 1 and tensor.numel():
            with self._together():
                dist.broadcast(tensor, owner, group=self._group_for(tensor))
        return tensor

    def _group_for(self, tensor: torch.Tensor) -> Any:
        if self.nccl is None or not tensor.is_cuda:
            return None
        dist.barrier()  # gloo fails at once if a rank is gone, where NCCL would wait for it
        return self.nccl

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:  # not to be retried: the others are halfway through the call
            raise MemoryError(str(error)) from error
        except RuntimeError as error:
            cause = textwrap.shorten(str(error), 300)
            if "nccl" in cause.lower():
                raise RunError(f"NCCL failed on rank {self.rank} ({cause}). {_NO_NCCL}=1 uses gloo instead.") from error
            raise RankLost(f"Rank {self.rank} lost touch with another rank ({cause}).") from error


ALONE = ProcessGroup()
