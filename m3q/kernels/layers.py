"""Packed layers, on the best back end that works. Each is one opaque operator to `torch.compile`."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import Protocol
from weakref import WeakValueDictionary

import torch

from m3q.errors import InputError
from m3q.kernels.packed import PackedMatrices, TrellisMatrices
from m3q.models.activation import Activation

SETTING = "M3Q_KERNEL"
# For integer linears, integer experts and trellis experts, fastest first.
DENSE_BACKENDS = ("dense", "humming", "torch")
INTEGER_BACKENDS = ("mixed", "humming", "torch")
TRELLIS_BACKENDS = ("trellis", "torch")
BACKENDS = ("mixed", "dense", "humming", "trellis", "torch")
MOST_SLOTS = 16384  # tokens times experts for each, that the experts take at once. It bounds their scratch memory

_log = logging.getLogger(__name__)
_layers: WeakValueDictionary[str, Callable[..., torch.Tensor]] = WeakValueDictionary()


class Decodable(Protocol):
    """Quantized matrices of one shape, as much of them as the torch back end needs."""

    rows: int
    columns: int
    device: torch.device

    def decode(self, number: int, /) -> torch.Tensor: ...


Matrices = PackedMatrices | TrellisMatrices | Decodable


def _device(matrices: Matrices) -> torch.device:
    return matrices.words.device if isinstance(matrices, PackedMatrices | TrellisMatrices) else matrices.device


@torch.library.custom_op("m3q::multiply", mutates_args=())
def _multiply(inputs: torch.Tensor, routing: list[torch.Tensor], layer: str, width: int) -> torch.Tensor:
    if not len(inputs):
        return inputs.new_empty(0, width)
    inputs = inputs.contiguous()
    aligned = inputs.clone() if inputs.data_ptr() % 16 else inputs  # the kernels read 16 bytes at a time
    tensors = aligned, *(tensor.contiguous() for tensor in routing)
    if not routing or routing[0].numel() <= MOST_SLOTS:
        return _layers[layer](*tensors)
    outputs, count = inputs.new_empty(len(inputs), width), -(-len(inputs) // (MOST_SLOTS // routing[0].shape[1]))
    for target, *batch in zip(*(tensor.tensor_split(count) for tensor in (outputs, *tensors)), strict=True):
        target.copy_(_layers[layer](*batch))
    return outputs


@_multiply.register_fake
def _(inputs: torch.Tensor, routing: list[torch.Tensor], layer: str, width: int) -> torch.Tensor:
    return inputs.new_empty(inputs.shape[0], width)


def _obstacle(name: str, matrices: Matrices, dtype: torch.dtype) -> str | None:
    """Why this back end cannot run the matrices, or None if it can."""
    device = _device(matrices)
    if name != "torch":
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA GPU of SM80 or later"
        if dtype not in (torch.bfloat16, torch.float16):
            return "it needs BF16 or F16 activations"
    try:
        return import_module(f"m3q.kernels.{name}_backend").obstacle(matrices)
    except ImportError as error:
        return f"{error.name} is not installed; run `pip install 'm3q[vllm]'`"


_warn_once = cache(_log.warning)


def _backend(name: str | None, backends: Sequence[str], dtype: torch.dtype, *matrices: Matrices) -> ModuleType:
    """Of a format's `backends`, return the named one, or else the first that works."""
    name = name or os.environ.get(SETTING) or "auto"
    if name not in ("auto", *BACKENDS):
        raise InputError(f"{SETTING} is {name!r}. Use auto, {', '.join(BACKENDS)}.")
    reasons: list[str] = []
    for candidate in [name] if name in backends else backends:
        if not (reason := next(filter(None, (_obstacle(candidate, each, dtype) for each in matrices)), None)):
            if reasons and _device(matrices[0]).type == "cuda":
                _warn_once(f"m3q falls back to its slower {candidate} back end. {' '.join(reasons)}")
            return import_module(f"m3q.kernels.{candidate}_backend")
        reasons.append(f"The {candidate} back end cannot run {matrices[0].rows} × {matrices[0].columns}: {reason}.")
    raise InputError(f"{reasons[0]} Unset {SETTING}.")


class _Layer:
    def __init__(self, name: str, kernel: Callable[..., torch.Tensor], width: int) -> None:
        """A compiled graph holds `name`, and may be cached, so it should be the same in every run."""
        self._key = next(key for copy in count() if (key := f"{name}#{copy}") not in _layers)
        self._kernel = _layers[self._key] = kernel
        self._width = width

    def _run(self, inputs: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        outputs = torch.ops.m3q.multiply(inputs.reshape(-1, inputs.shape[-1]), list(routing), self._key, self._width)
        return outputs.view(*inputs.shape[:-1], self._width)


class PackedLinear(_Layer):
    def __init__(
        self,
        name: str,
        matrix: Matrices,
        dtype: torch.dtype,
        backend: str | None = None,
        *,
        backends: Sequence[str] = DENSE_BACKENDS,
    ) -> None:
        """`matrix` may be repacked in place, and must not be used afterwards."""
        super().__init__(name, _backend(backend, backends, dtype, matrix).Linear(matrix, dtype), matrix.rows)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._run(inputs)


class PackedExperts(_Layer):
    def __init__(
        self,
        name: str,
        gate_up: Matrices,
        down: Matrices,
        local_of: list[int],
        activation: Activation,
        dtype: torch.dtype,
        backend: str | None = None,
        *,
        backends: Sequence[str] = INTEGER_BACKENDS,
    ) -> None:
        """`local_of` gives each of the layer's experts its place in the matrices, or -1 if another rank has it."""
        places = torch.tensor(local_of, dtype=torch.int32, device=_device(down))
        kernel = _backend(backend, backends, dtype, gate_up, down).Experts(gate_up, down, places, activation, dtype)
        super().__init__(name, kernel, down.rows)

    def __call__(self, inputs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The weighted sum over each token's chosen experts. An id that is not here, or no expert's, adds nothing."""
        return self._run(inputs, ids, weights.float())


class PlainLinear:
    def __init__(self, weight: torch.Tensor) -> None:
        # With the matrix laid out for it once, oneDNN is 1.4 to 2 times as fast as torch's default on an AMD CPU.
        self._is_laid_out = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 256) if self._is_laid_out else weight

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._is_laid_out:
            return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, None, "none", [], "")
        return inputs @ self._weight.T
