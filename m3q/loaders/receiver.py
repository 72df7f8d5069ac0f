"""Take one matrix's tensors as they arrive, whole and in any order, and keep this rank's share of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from m3q.errors import InputError
from m3q.formats import gptq, integer
from m3q.formats.base import Format, TensorSpec
from m3q.formats.table import PLAIN
from m3q.loaders.served_model import Matrix
from m3q.models.model import is_finite

SUFFIXES = ("qweight", "qzeros", "scales", "g_idx", "weight", "weight_scale", "weight_scale_inv")
_VERIFY = "Run `m3q verify` on the checkpoint."
_symmetric_zeros = lru_cache(maxsize=32)(gptq.symmetric_zeros)


class Share(NamedTuple):
    """Which part of a matrix a rank keeps, and where. `scales` is None for an unquantized one."""

    rows: slice
    columns: slice
    values: torch.Tensor
    scales: torch.Tensor | None = None


class Receiver:
    def __init__(self, matrix: Matrix, share: Share, source_formats: Sequence[Format]) -> None:
        """With `source_formats`, the matrix comes in one of them, and is rounded here."""
        self._matrix, self._share, self._source_formats = matrix, share, source_formats
        self._is_packed = matrix.scheme != PLAIN and not source_formats
        self._seen: set[str] = set()
        self._waiting: dict[str, torch.Tensor] = {}

    def receive(self, suffix: str, tensor: torch.Tensor) -> None:
        if suffix in self._seen:
            raise self._fault(suffix, "came twice")
        self._seen.add(suffix)
        if self._source_formats:
            self._round_once_complete(suffix, tensor)
        elif self._is_packed:
            self._check_packed(suffix, tensor)
            self._keep(suffix, tensor)
        elif suffix == "weight" and tensor.shape == self._matrix.shape and tensor.itemsize > 1:
            self._keep(suffix, tensor)
        else:
            raise self._fault(suffix, f"is {TensorSpec.of(tensor)}, but config.json leaves the matrix unquantized")

    def require_complete(self) -> None:
        needed = ["qweight", "qzeros", "scales"] if self._is_packed else ["weight"]
        if absent := next((suffix for suffix in needed if suffix not in self._seen), None):
            raise self._fault(absent, "was never loaded")
        if self._waiting:
            raise self._fault(min(self._waiting), "came without the FP8 weight or scale that goes with it")

    def _fault(self, suffix: str, fault: str) -> InputError:
        return InputError(f"{self._matrix.name}.{suffix} {fault}. {_VERIFY}")

    def _check_packed(self, suffix: str, tensor: torch.Tensor) -> None:
        shape, scheme = self._matrix.shape, self._matrix.scheme
        wanted = (scheme.layout(shape) | {"g_idx": TensorSpec("I32", shape[1:])}).get(suffix)
        if (found := TensorSpec.of(tensor)) != wanted:
            raise self._fault(suffix, f"is {found}, but config.json calls for {wanted or 'packed tensors'} ({scheme})")
        if suffix == "qzeros" and not torch.equal(tensor, _symmetric_zeros(shape, scheme, tensor.device)):
            raise self._fault(suffix, "holds zero points that are not the symmetric one")
        if suffix == "g_idx" and not gptq.keeps_input_order(tensor, scheme):
            raise self._fault(suffix, "reorders the inputs")
        if suffix == "scales" and not is_finite(tensor):
            raise self._fault(suffix, "holds NaN or infinite values")

    def _round_once_complete(self, suffix: str, tensor: torch.Tensor) -> None:
        if suffix == "weight_scale" and tensor.itemsize > 1:  # M3's loader gives block FP8's scales MXFP8's name
            suffix = "weight_scale_inv"
        # Some loaders reuse their buffer, so what must wait is copied.
        parts = self._waiting | {suffix: tensor.to(self._share.values.device, copy=True)}
        weight, self._waiting = parts.get("weight"), parts
        if weight is None or (weight.itemsize == 1 and len(parts) == 1):
            return
        shape, specs, self._waiting = self._matrix.shape, {key: TensorSpec.of(part) for key, part in parts.items()}, {}
        storage = next((storage for storage in self._source_formats if storage.claims(specs)), None)
        if (
            not storage
            or not storage.is_source
            or storage.layout(shape, storage.scheme_of(shape, specs), specs) != specs
        ):
            raise self._fault("weight", f"is {specs['weight']}, but config.json calls for floats {list(shape)}")
        if not is_finite(decoded := storage.decode(parts)):
            raise self._fault("weight", "holds NaN or infinite values")
        scheme = self._matrix.scheme
        rounded = (
            {"weight": decoded} if scheme == PLAIN else scheme.format.encode(integer.round_to_nearest(decoded, scheme))
        )
        for name, part in rounded.items():
            self._keep(name, part)

    def _keep(self, suffix: str, tensor: torch.Tensor) -> None:
        (rows, columns, values, scales), scheme = self._share, self._matrix.scheme
        if suffix == "weight":
            values.copy_(tensor[rows, columns])
        elif suffix == "qweight":  # transposed on the device, where that is quick
            words = slice(columns.start * scheme.bits // 32, columns.stop * scheme.bits // 32)
            values.copy_(tensor[words, rows].to(values.device).T)
        elif suffix == "scales" and scales is not None:
            # The share's groups may be smaller than the matrix's, where a rank's edge cuts through one.
            step = (columns.stop - columns.start) // scales.shape[1]
            groups = torch.arange(columns.start, columns.stop, step, device=scales.device) // scheme.group_size
            scales.copy_(tensor[:, rows].to(scales.device)[groups].T)
