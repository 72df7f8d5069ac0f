"""The exchange of tokens between data-parallel ranks. vLLM has it for NCCL alone."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from vllm_torch_kernels.release import replace


def _all_gather(self, tensors, dim, sizes):
    assert dim == 0

    def gathered(own):
        parts = [own.new_empty(size, *own.shape[1:]) for size in sizes]
        parts[self.rank_in_group].copy_(own)
        for part, rank in zip(parts, self.ranks, strict=True):
            torch.distributed.broadcast(part, rank, group=self.device_group)
        return torch.cat(parts)

    return list(map(gathered, tensors))


def _reduce_scatter(self, tensor, dim, sizes):
    return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


def install():
    replace(CpuCommunicator, all_gatherv=_all_gather, reduce_scatterv=_reduce_scatter)
