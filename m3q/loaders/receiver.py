"""Check one matrix's tensors as they arrive, unsharded and in any order, and pass them to the rank's holder."""

from collections.abc import Sequence

import torch

from m3q.errors import InputError
from m3q.formats.base import Format, TensorSpec
from m3q.formats.table import PLAIN, suffix_in_file
from m3q.kernels.holders import Holder, WeightShard
from m3q.models.model import is_finite

_VERIFY = "Run `m3q verify` on the checkpoint."


class Receiver:
    def __init__(self, name: str, shard: WeightShard, holder: Holder, source_formats: Sequence[Format]) -> None:
        """With `source_formats`, the matrix comes in one of them, and is rounded here."""
        self._name, self._shard, self._holder, self._source_formats = name, shard, holder, source_formats
        self._layout = (PLAIN if source_formats else shard.scheme).layout(shard.whole_shape)
        self._seen: set[str] = set()
        self._waiting: dict[str, torch.Tensor] = {}

    def receive(self, suffix: str, tensor: torch.Tensor) -> None:
        if suffix in self._seen:
            raise self._fault(suffix, "came twice")
        self._seen.add(suffix)
        if self._source_formats:
            self._round_once_complete(suffix, tensor)
        else:
            self._check(suffix, tensor)
            self._holder.put(self._shard, suffix, tensor)

    def require_complete(self) -> None:
        if absent := next((suffix for suffix in self._layout if suffix not in self._seen), None):
            raise self._fault(absent, "was never loaded")
        if self._waiting:
            raise self._fault(min(self._waiting), "came without the FP8 weight or scale that goes with it")
        for suffix, fault in self._holder.faults(self._shard).items():
            if fault:
                raise InputError(f"{self._name}.{suffix} {fault}")

    def _fault(self, suffix: str, fault: str) -> InputError:
        return InputError(f"{self._name}.{suffix} {fault}. {_VERIFY}")

    def _check(self, suffix: str, tensor: torch.Tensor) -> None:
        shape, scheme, found = self._shard.whole_shape, self._shard.scheme, TensorSpec.of(tensor)
        if found != (wanted := self._layout.get(suffix)):
            # The format may take an optional part, or another type.
            specs = self._layout | {suffix: found}
            if not scheme.format.claims(specs) or scheme.format.layout(shape, scheme, specs).get(suffix) != found:
                raise self._fault(suffix, f"is {found}, but config.json calls for {wanted or 'none'} ({scheme})")
        if fault := scheme.format.part_fault(suffix, tensor, shape, scheme):
            raise InputError(f"{self._name}.{suffix} {fault}")

    def _round_once_complete(self, suffix: str, tensor: torch.Tensor) -> None:
        # Some loaders reuse their buffer, so what must wait is copied.
        self._waiting[suffix_in_file(suffix, tensor.dtype)] = tensor.to(self._holder.device, copy=True)
        parts, shape, scheme = self._waiting, self._shard.whole_shape, self._shard.scheme
        if "weight" not in parts:
            return
        specs = {key: TensorSpec.of(part) for key, part in parts.items()}
        source = next((each for each in self._source_formats if each.claims(specs)), None)
        layout = source.layout(shape, source.scheme_of(shape, specs), specs) if source else {}
        if specs.keys() < layout.keys():
            return
        if not source or layout != specs:
            raise self._fault("weight", f"is {specs['weight']}, but config.json calls for floats {list(shape)}")
        if not is_finite(decoded := source.decode(parts)):
            raise self._fault("weight", "holds NaN or infinite values")
        self._waiting, format = {}, scheme.format
        rounded = {"weight": decoded} if scheme == PLAIN else format.encode(format.round_to_nearest(decoded, scheme))
        for name, part in rounded.items():
            self._holder.put(self._shard, name, part)
