"""Integers with zero points, as other tools write them: a weight is (code - zero point) × scale."""

from abc import abstractmethod

import torch

from m3q.errors import InputError
from m3q.formats import integer
from m3q.formats.base import Format, Parts, Scheme, Shape
from m3q.formats.faults import DAMAGED, group_fault

REORDERED = (
    "reorders the inputs (desc_act or actorder), which vLLM no longer runs. "
    "Decode it with `m3q convert --target bf16`, or quantize again without reordering."
)
UNKNOWN_GROUP = f"names a group that has no scale. {DAMAGED}"


def decode(
    codes: torch.Tensor, zero_points: torch.Tensor, scales: torch.Tensor, groups: torch.Tensor | None = None
) -> torch.Tensor:
    """F32 `[out, in]`. Zero points and scales are `[out, groups]`; `groups` has each input's, if they are reordered."""
    zero_points = zero_points.float().expand_as(scales)
    if groups is None:
        # In place: going through `integer.decode` takes a CPU over twice as long.
        values = codes.to(torch.float32, copy=True).unflatten(-1, (scales.shape[1], -1))
        return values.sub_(zero_points.unsqueeze(-1)).mul_(scales.float().unsqueeze(-1)).flatten(-2)
    if not _are_known(groups, scales.shape[1]):
        raise InputError(f"Its order of inputs {UNKNOWN_GROUP}")
    return (codes - zero_points[:, groups]).mul_(scales[:, groups])


def is_in_order(groups: torch.Tensor, group_size: int) -> bool:
    return torch.equal(groups, torch.arange(len(groups), dtype=groups.dtype, device=groups.device) // group_size)


def reordering_fault(groups: torch.Tensor, group_size: int) -> str:
    return REORDERED if _are_known(groups, len(groups) // group_size) else UNKNOWN_GROUP


def _are_known(groups: torch.Tensor, count: int) -> bool:
    return bool(((groups >= 0) & (groups < count)).all())


class AffineFormat(Format):
    """What their packings share. m3q writes none of them, but can move the values from any to compressed-tensors'."""

    is_source = False  # its original is better to start from
    order_suffix = ""  # of the optional part that gives each input's group

    @abstractmethod
    def codes(self, parts: Parts) -> torch.Tensor:
        """U8 `[out, in]`."""

    @abstractmethod
    def zero_points(self, parts: Parts, codes: torch.Tensor) -> torch.Tensor:
        """U8 `[out, groups]`: the codes that stand for zero."""

    @abstractmethod
    def group_scales(self, parts: Parts) -> torch.Tensor:
        """`[out, groups]`."""

    def describe(self, scheme: Scheme) -> str:
        return integer.describe(scheme)

    def decode(self, parts: Parts) -> torch.Tensor:
        codes = self.codes(parts)
        return decode(codes, self.zero_points(parts, codes), self.group_scales(parts), parts.get(self.order_suffix))

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        order, scales = self.order_suffix, self.suffixes[1]
        if order in parts and not is_in_order(parts[order], scheme.group_size):
            return {order: reordering_fault(parts[order], scheme.group_size)}
        return {scales: group_fault(parts, scales, self.decode, 2**scheme.bits - 1, is_signed=True)}
