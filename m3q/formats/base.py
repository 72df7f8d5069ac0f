"""`Format`: all that the rest of m3q knows of a way to store a matrix as tensors.

A matrix's tensors are its *parts*, keyed by the suffix of their names: `weight`, `scales` and so on.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch

from m3q.formats.faults import NOT_FINITE
from m3q.formats.quantizer import Quantized, Quantizer

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "F32": torch.float32,
    "I64": torch.int64,
    "F64": torch.float64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
STATIC_SCALE = "input_scale"  # one calibrated scale for all of a matrix's inputs
STATIC_ZERO_POINT = "input_zero_point"

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls.typed(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def typed(cls, dtype: torch.dtype, shape: Shape) -> "TensorSpec":
        return cls(_DTYPE_NAMES[dtype], shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def is_f32_scalar(self) -> bool:
        return self.dtype == "F32" and self.shape in ((), (1,))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


Parts = Mapping[str, torch.Tensor]
Specs = Mapping[str, TensorSpec]
ALL = slice(None)
WHOLE_ROW = -1  # the group size of matrices that have one scale for each row, whatever their widths
SAMPLED_ROWS = 64  # of a matrix, to predict its rounding error


@dataclass(frozen=True, slots=True)
class Scheme:
    """A format with its free choices made."""

    format: "Format"
    bits: int
    group_size: int  # inputs that share a scale, or 0 if there are no groups

    def layout(self, shape: Shape) -> dict[str, TensorSpec]:
        return self.format.layout(shape, self, {})

    def nbytes(self, shape: Shape, *, loaded: bool = False) -> int:
        """In a file or, if `loaded`, in a server's memory."""
        skipped = self.format.unloaded_suffixes if loaded else ()
        return sum(spec.nbytes for suffix, spec in self.layout(shape).items() if suffix not in skipped)

    def __str__(self) -> str:
        return self.format.describe(self)


@dataclass(frozen=True)
class Sampler:
    """Reads a short run of weights at each of some spots, in many matrices of one shape and format at once."""

    shape: Shape
    spots: Sequence[tuple[int, int]]  # the row and column where a run starts; the column is a multiple of the width
    width: int  # a multiple of 32
    read: Callable[[str, Sequence[int], int], torch.Tensor]  # suffix, first elements, count: [matrices * spots, count]

    def runs(self, suffix: str, weights_per_element: int = 1) -> torch.Tensor:
        """Of a tensor whose rows are the matrix's."""
        starts = [(row * self.shape[1] + column) // weights_per_element for row, column in self.spots]
        return self.read(suffix, starts, max(self.width // weights_per_element, 1))


class Activations(NamedTuple):
    """How a server rounds the inputs of a matrix."""

    format: "Format"
    scale_suffix: str | None = None  # of the calibrated scale; None if every scale is found from the inputs


class Estimates(NamedTuple):
    """What `m3q plan` can expect of a scheme without seeing a weight."""

    squared_error: float  # on Gaussian weights of variance 1
    tuning_time: float = 1.0  # relative to the integers'
    staged_inputs: int = 0  # its kernel copies each expert's inputs, padded to a multiple of this many, if not 0


class Format(ABC):
    """A format that m3q only reads needs `name`, `suffixes` and the three abstract methods.

    To be written, it adds `key`, `bit_widths` and `round_to_nearest`; to be tuned, `quantizer` or
    `round_with_feedback`. All else has a default.
    """

    name: str  # for messages and `inspect`
    suffixes: tuple[str, ...]  # of every part that it may have, the codes first
    bit_widths: tuple[float, ...] = ()  # ascending
    group_size: int | None = None  # None if the user chooses it
    key: str | None = None  # what `--format` or `--target` calls it, if m3q writes it

    is_coarse = True  # False for those in which models are published as originals
    recode_error = 0.0  # the relative squared error of `recode`
    shared_suffixes: tuple[str, ...] = ()  # parts that a server takes from just one of the matrices that it fuses
    unloaded_suffixes: tuple[str, ...] = ()  # parts that a server checks and drops
    mendable_faults: tuple[str, ...] = ()  # those of `faults` that `recode` mends

    batch_factor = 1  # times the usual number of experts, which it takes at once to keep a GPU busy
    gate_up_discount = 1.0  # on gate+up's measured costs, if tuning wins back more of them than of down's

    is_weight_only = True  # False if its kernels may round their inputs too
    always_rounds_inputs = False
    input_scale_suffix: str | None = None  # of the calibrated scale that rounding the inputs takes

    dialects: tuple[str, ...] = ()  # the kinds of `quantization_config` that declare it to stock vLLM
    compressed_tensors_name: str | None = None
    modelopt_algorithms: Mapping[str, bool] = {}  # each with whether it has an input scale

    def scheme(self, bits: float | None = None, group_size: int = 0) -> Scheme:
        """The arguments may be left out where the format allows no choice."""
        bits = cast(int, bits or self.bit_widths[0])  # a half step reaches only the format that has it
        return Scheme(self, bits, group_size if self.group_size is None else self.group_size)

    @property
    def is_source(self) -> bool:
        """Whether `quantize` may start from it. What only m3q's plugin serves has an original to start from."""
        return bool(self.dialects) or not self.is_coarse

    def describe(self, scheme: Scheme) -> str:
        return f"{self.name} at {scheme.bits} bits" if self.bit_widths[1:] else self.name

    # Detecting and reading

    def configured(self, section: Mapping[str, Any]) -> "Format":
        """Return the format with any settings of this `quantization_config`. It may refuse them."""
        return self

    def settings(self) -> dict[str, Any]:
        """What `configured` must find in the `quantization_config` that m3q writes for its plugin."""
        return {}

    def claims(self, specs: Specs) -> bool:
        """Whether the parts are meant to be this format, whole or not."""
        return self.suffixes[0] in specs

    @abstractmethod
    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        """What the headers imply. Damaged parts give a scheme whose layout they fail to match."""

    @abstractmethod
    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        """The parts of a matrix. Where several types or shapes will do, those of `found` are taken."""

    def declared_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        """Optional parts that the config calls for. If one were lost, the others would decode to wrong values."""
        return ()

    @abstractmethod
    def decode(self, parts: Parts) -> torch.Tensor:
        """The `[out, in]` matrix, in the model's own basis.

        With no kernel for the format, the plugin calls this inside CUDA graphs: it must then read no value to the host.
        """

    def sample(self, sampler: Sampler, scheme: Scheme) -> torch.Tensor | None:
        """Weights from around each spot, one row each, decoded closely enough to tell their size.

        With None, absurd weights are found only when the whole matrix is decoded.
        """
        return None

    def part_fault(self, suffix: str, part: torch.Tensor, shape: Shape, scheme: Scheme) -> str | None:
        """Why a kernel could not use this part, judged alone. A server asks as each arrives: keep it quick."""
        if suffix == self.suffixes[0] or not part.is_floating_point():
            return None
        extremes = torch.stack((part if part.itemsize > 1 else part.float()).aminmax())  # they carry any NaN
        return None if extremes.isfinite().all() else NOT_FINITE

    def faults(self, parts: Parts, shape: Shape, scheme: Scheme) -> dict[str, str | None]:
        """By suffix, why a kernel could not use that part's values. `parts` has any input scale too.

        It takes the codes from `parts` only if it must: reading them costs as much as reading the model.
        """
        present = (suffix for suffix in self.suffixes[1:] if suffix in parts)
        return {suffix: self.part_fault(suffix, parts[suffix], shape, scheme) for suffix in present}

    # Sharding and repacking

    def block(self, scheme: Scheme) -> tuple[int, int]:
        """The rows and columns of which a matrix, or a shard of one, must have whole multiples."""
        return 32, scheme.group_size or 32

    def axes(self, suffix: str) -> tuple[int | None, int | None]:
        """The axes of a part that run along the matrix's rows and along its columns."""
        return 0, 1

    def shard(self, suffix: str, part: torch.Tensor, shape: Shape, rows: slice, columns: slice = ALL) -> torch.Tensor:
        """Cut one part down to that of a block of the matrix, such as a rank's, or the gate of a gate+up."""
        for axis, span, size in zip(self.axes(suffix), (rows, columns), shape, strict=True):
            if axis is not None:
                start, stop = (end * part.shape[axis] // size for end in span.indices(size)[:2])
                part = part.narrow(axis, start, stop - start)
        return part

    def common_scheme(self, schemes: Sequence[Scheme]) -> Scheme | None:
        """The smallest scheme that holds the values of all these matrices, which are in this format."""
        return schemes[0] if len(set(schemes)) == 1 else None

    def stock_scheme(self, scheme: Scheme) -> Scheme | None:
        """The scheme in which stock vLLM reads these values, whatever their names. None if it takes m3q's plugin."""
        return scheme if self.dialects else None

    def holds(self, scheme: Scheme, source: Scheme) -> bool:
        """Whether `recode` can store a matrix of the `source` scheme in `scheme` with the same values."""
        return scheme == source

    def recode(self, suffix: str, parts: Parts, shape: Shape, scheme: Scheme, source: Scheme) -> torch.Tensor:
        """One part of a matrix in `scheme`, from its parts in `source`."""
        return parts[suffix]

    def needs_recoding(self, first_byte: Callable[[str], int | None], scheme: Scheme) -> bool:
        """Whether a plain copy would keep one of the `mendable_faults`, given the first byte of any part."""
        return False

    # Quantizing

    def at_effort(self, effort: str) -> "Format":
        """Return the format with the settings that this `--effort` writes."""
        return self

    def round_to_nearest(self, weight: torch.Tensor, scheme: Scheme, kernels: ModuleType | None = None) -> Quantized:
        """Quantize with no data. `kernels` are the tuner's, for the weight's device."""
        raise NotImplementedError(f"m3q does not write {self.name}")

    def quantizer(self, schemes: Sequence[Scheme], weights: Sequence[torch.Tensor], kernels: ModuleType) -> Quantizer:
        """For LDLQ on a batch of matrices, in a format that rounds each weight alone."""
        raise NotImplementedError(f"{self.name} has no quantizer")

    def round_with_feedback(
        self,
        weights: Sequence[torch.Tensor],
        hessians: Sequence[torch.Tensor],
        output_hessians: Sequence[torch.Tensor],
        schemes: Sequence[Scheme],
        row_blocks: int,
        kernels: ModuleType | None,
    ) -> Sequence[Quantized]:
        """The whole of LDLQ, in a format that rounds many weights together. The Hessians are damped already."""
        raise NotImplementedError(f"{self.name} has no rounding of its own with feedback")

    @property
    def is_written(self) -> bool:
        return type(self).round_to_nearest is not Format.round_to_nearest

    @property
    def has_quantizer(self) -> bool:
        return type(self).quantizer is not Format.quantizer

    @property
    def is_tuned(self) -> bool:
        """If not, every effort rounds to nearest."""
        return self.has_quantizer or type(self).round_with_feedback is not Format.round_with_feedback

    def round_at_scales(self, weight: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> Quantized:
        """Quantize with `[out, groups]` scales that another tuner chose."""
        raise NotImplementedError(f"{self.name} takes no scales from outside")

    def encode(self, weight: Any) -> dict[str, torch.Tensor]:
        """The parts of what `round_to_nearest` or the quantizer made."""
        return dict(weight.parts)

    def expected_errors(self, weight: torch.Tensor, sensitivity: torch.Tensor, kernels: ModuleType) -> torch.Tensor:
        """For each bit width, the sum over groups of their mean squared rounding error times `sensitivity`."""
        group_size = weight.shape[1] // sensitivity.shape[1]
        sample = weight[:: max(len(weight) // SAMPLED_ROWS, 1)][:SAMPLED_ROWS].float()
        rounded = (self.round_to_nearest(sample, self.scheme(bits, group_size), kernels) for bits in self.bit_widths)
        errors = torch.stack([(each.decode() - sample).square().sum() for each in rounded])
        energies = weight.float().square().unflatten(1, (-1, group_size)).mean(-1)
        return errors / sample.square().sum().clamp_min(1e-30) * (sensitivity * energies).sum()

    def estimates(self, scheme: Scheme) -> Estimates | None:
        """With None, `m3q plan` does not compare the format with others."""
        return None

    # Activations

    def for_inputs(self, kind: str, bits: int, group_size: int | None) -> "Format | None":
        """The format, if it rounds inputs dynamically to this compressed-tensors type. No group means a token."""
        return None

    def round_inputs(self, inputs: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """F32 `[..., columns]` as the kernel sees it. `scales` are those stored for the matrices that it runs."""
        return inputs

    def input_scale(self, peak: torch.Tensor) -> torch.Tensor:
        """The part `input_scale_suffix`, for inputs of up to this magnitude."""
        raise NotImplementedError(f"{self.name} has no input scale")

    # Declaring

    def compressed_tensors_arguments(self, scheme: Scheme) -> dict[str, Any]:
        """The `weights` of a group in compressed-tensors' config."""
        arguments = {"num_bits": scheme.bits, "type": "float", "symmetric": True, "dynamic": False}
        if scheme.group_size == WHOLE_ROW:
            return arguments | {"strategy": "channel"}
        return arguments | {"strategy": "group", "group_size": scheme.group_size}

    def from_compressed_tensors(self, name: str, weights: Mapping[str, Any]) -> Scheme | None:
        """The scheme that such a group declares, if it is one of this format's."""
        if name != self.compressed_tensors_name:
            return None
        scheme = Scheme(self, weights["num_bits"], weights.get("group_size"))  # type: ignore[arg-type]
        is_known = (
            weights.get("type", "int") == self.compressed_tensors_arguments(scheme)["type"]
            and (self.group_size is None or scheme == self.scheme())
            and weights.get("symmetric", True)
        )
        return scheme if is_known else None


@dataclass(frozen=True)
class Encoded:
    """A quantized matrix that is kept as its parts. A format needs a type of its own only for speed."""

    parts: Parts
    shape: Shape
    format: Format

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.format.decode(self.parts).to(dtype)

    def split(self, rows: int) -> list["Encoded"]:
        def piece(span: slice) -> dict[str, torch.Tensor]:
            return {key: self.format.shard(key, part, self.shape, span) for key, part in self.parts.items()}

        spans = (slice(start, start + rows) for start in range(0, self.shape[0], rows))
        return [Encoded(piece(span), (rows, self.shape[1]), self.format) for span in spans]


def has_dtype(specs: Specs, suffix: str, *dtypes: str) -> bool:
    return suffix in specs and specs[suffix].dtype in dtypes
