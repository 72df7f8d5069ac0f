"""The functions of `torch_kernels`, each fused into one Triton kernel. See there for shapes and meaning."""

# mypy: disable-error-code="no-untyped-def"
# (Triton reads annotations as types for its own compiler, so pointers and strides carry none.)

import torch
import triton
import triton.language as tl

from m3q.formats import fp4, integer, nvfp4
from m3q.formats.fp4 import Fp4Weight, Scaling
from m3q.formats.quantizer import FIXED_POINT_HALF
from m3q.kernels import tuning_torch
from m3q.models.activation import Activation

SWEEP_COLUMNS = 128

search_rings = tuning_torch.search_rings

_SMALLEST_SCALE = tl.constexpr(integer.SMALLEST_SCALE)
_LARGEST_SCALE = tl.constexpr(integer.LARGEST_SCALE)
_FIXED_POINT_HALF = tl.constexpr(float(FIXED_POINT_HALF))
_LARGEST_FP4 = tl.constexpr(fp4.LARGEST)
_SMALLEST_E4M3 = tl.constexpr(nvfp4.SMALLEST_SCALE)
_LARGEST_E4M3 = tl.constexpr(nvfp4.LARGEST_SCALE)
_SMALLEST_PEAK = tl.constexpr(nvfp4.SMALLEST_PEAK)
# Adding 1.5 * 2^23 pushes the fraction out of an F32, which rounds half to even, as torch does.
_ROUNDING_SHIFT = tl.constexpr(12582912.0)


@triton.jit
def _round(values):
    return (values + _ROUNDING_SHIFT) - _ROUNDING_SHIFT


@triton.jit
def _nearest_codes(positions, half):
    return _round(tl.minimum(tl.maximum(positions, -half), half - 1))


@triton.jit
def _power_below(positive):
    return (positive.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _fp4_spacing(positions):
    return _power_below(tl.minimum(tl.maximum(tl.abs(positions), 1.0), 4.0)) * 0.5


@triton.jit
def _nearest_fp4(positions):
    shift = _fp4_spacing(positions) * _ROUNDING_SHIFT
    return (tl.minimum(tl.maximum(positions, -_LARGEST_FP4), _LARGEST_FP4) + shift) - shift


@triton.jit
def _sign(values):
    return (values > 0).to(tl.float32) - (values < 0).to(tl.float32)


@triton.jit
def _storable(scales):
    size = tl.minimum(tl.maximum(tl.abs(scales), _SMALLEST_SCALE), _LARGEST_SCALE).to(tl.float16).to(tl.float32)
    return tl.where(scales < 0, -size, size)


@triton.jit
def _search_kernel(
    groups_ptr, importance_ptr, half_ptr, ratios_ptr, scales_ptr, groups, rows,
    CANDIDATES: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    member = group // groups
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = group * GROUP + tl.arange(0, GROUP)
    values = tl.load(groups_ptr + column[:, None] * rows + row[None, :], mask=row[None, :] < rows, other=0.0)
    importance = tl.load(importance_ptr + column)[:, None]
    half = tl.load(half_ptr + member)

    low, high = tl.min(values, 0), tl.max(values, 0)
    plain = _storable(tl.where(-low > high, low, high) / -half)
    positions = values / plain[None, :]
    least = tl.full([ROWS], float("inf"), tl.float32)
    best = tl.full([ROWS], 1.0, tl.float32)
    for candidate in range(CANDIDATES):
        ratio = tl.load(ratios_ptr + member * CANDIDATES + candidate)
        miss = positions - _nearest_codes(positions * (1.0 / ratio), half) * ratio
        error = tl.sum(importance * miss * miss, 0)
        best = tl.where(error < least, ratio, best)
        least = tl.minimum(error, least)
    tl.store(scales_ptr + group * rows + row, plain * best, mask=row < rows)


def search_scales(
    groups: torch.Tensor, importance: torch.Tensor, half: torch.Tensor, ratios: torch.Tensor
) -> torch.Tensor:
    batch, count, group_size, rows = groups.shape
    scales = groups.new_empty(batch, count, rows)
    _search_kernel[batch * count, triton.cdiv(rows, 32)](
        groups.contiguous(), importance.contiguous(), half, ratios.contiguous(), scales, count, rows,
        CANDIDATES=ratios.shape[1], GROUP=group_size, ROWS=32,
    )  # fmt: skip
    return scales


@triton.jit
def _sweep_kernel(
    targets_ptr, values_ptr, scales_ptr, coupling_ptr, half_ptr, errors_ptr,
    member_stride, coupling_member_stride, coupling_stride, rows,
    COLUMNS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, FP4: tl.constexpr,
):  # fmt: skip
    member = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, PADDED)
    first_column = member * member_stride + row
    tile = column[:, None] * rows + first_column[None, :]
    inside = (column[:, None] < COLUMNS) & (row[None, :] < rows)
    half = tl.load(half_ptr + member)
    coupling_ptr += member * coupling_member_stride

    targets = tl.load(targets_ptr + tile, mask=inside, other=0.0)
    for current in range(COLUMNS):
        here = first_column + current * rows
        value = tl.load(values_ptr + here, mask=row < rows, other=0.0)
        scale = tl.load(scales_ptr + here, mask=row < rows, other=1.0)
        pull = tl.load(coupling_ptr + current * coupling_stride + column, mask=column < COLUMNS, other=0.0)
        target = tl.sum(tl.where(column[:, None] == current, targets, 0.0), 0)
        # Exact division, so that the caller, dividing the same target, finds the same code.
        position = tl.div_rn(target, scale)
        error = value - (_nearest_fp4(position) if FP4 else _nearest_codes(position, half)) * scale
        tl.store(errors_ptr + here, error, mask=row < rows)
        targets += pull[:, None] * error[None, :]
    tl.store(targets_ptr + tile, targets, mask=inside)


def sweep(
    targets: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    coupling: torch.Tensor,
    half: torch.Tensor,
    errors: torch.Tensor,
    is_fp4: bool = False,
) -> None:
    batch, columns, rows = targets.shape
    if any(tensor.stride() != (targets.stride(0), rows, 1) for tensor in (targets, values, scales, errors)):
        raise ValueError("sweep takes slices of contiguous tensors of one shape")
    # One warp for each program keeps the 128 dependent steps free of barriers.
    _sweep_kernel[triton.cdiv(rows, 4), batch](
        targets, values, scales, coupling, half, errors,
        targets.stride(0), coupling.stride(0), coupling.stride(1), rows,
        COLUMNS=columns, PADDED=triton.next_power_of_2(columns), ROWS=4, FP4=is_fp4, num_warps=1,
    )  # fmt: skip


@triton.jit
def _activation_kernel(
    gate_up_ptr, by_middle_ptr, result_ptr, alpha, beta, limit, width, GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    unit = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at_gate, at_middle = unit < width, 2 * token * width + unit, token * width + unit
    raw_gate = tl.load(gate_up_ptr + at_gate, mask=inside).to(tl.float32)
    raw_up = tl.load(gate_up_ptr + at_gate + width, mask=inside).to(tl.float32)
    gate, up = tl.minimum(raw_gate, limit), tl.minimum(tl.maximum(raw_up, -limit), limit) + beta
    sigmoid = tl.sigmoid(alpha * gate)
    swish = gate * sigmoid
    if GRADIENT:
        grad_intermediate = tl.load(by_middle_ptr + at_middle, mask=inside).to(tl.float32)
        by_gate = grad_intermediate * up * (sigmoid + alpha * swish * (1 - sigmoid))
        tl.store(result_ptr + at_gate, tl.where(raw_gate <= limit, by_gate, 0.0), mask=inside)
        tl.store(
            result_ptr + at_gate + width, tl.where(tl.abs(raw_up) <= limit, grad_intermediate * swish, 0.0), mask=inside
        )
    else:
        tl.store(result_ptr + at_middle, swish * up, mask=inside)


def _run_activation(
    gate_up: torch.Tensor, grad_intermediate: torch.Tensor | None, result: torch.Tensor, activation: Activation
) -> torch.Tensor:
    width, limit = gate_up.shape[-1] // 2, min(activation.limit, torch.finfo(torch.float32).max)
    _activation_kernel[gate_up.shape[:-1].numel(), triton.cdiv(width, 1024)](
        gate_up.contiguous(), grad_intermediate, result, activation.alpha, activation.beta, limit, width,
        GRADIENT=grad_intermediate is not None, BLOCK=1024,
    )  # fmt: skip
    return result


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    return _run_activation(gate_up, None, gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2), activation)


def activation_gradient(gate_up: torch.Tensor, grad_intermediate: torch.Tensor, activation: Activation) -> torch.Tensor:
    return _run_activation(gate_up, grad_intermediate.contiguous(), gate_up.new_empty(gate_up.shape), activation)


@triton.jit
def _sign_step_kernel(
    positions_ptr, scales_ptr, weights_ptr, gradients_ptr, half_ptr, rounding_rate, scale_rate, groups,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, FP4: tl.constexpr,
):  # fmt: skip
    member = tl.program_id(1).to(tl.int64)
    local = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    inside = local < groups
    group = member * groups + local
    element = group * GROUP + tl.arange(0, GROUP)[None, :]
    half = tl.load(half_ptr + member)
    scales = tl.load(scales_ptr + group, mask=inside)
    ticks = tl.load(positions_ptr + element, mask=inside).to(tl.float32)
    gradients = tl.load(gradients_ptr + element, mask=inside).to(tl.float32)

    tick = half * (1 / _FIXED_POINT_HALF)  # in codes
    if FP4:
        ticks -= _sign(gradients) * _round(_fp4_spacing(ticks * tick) * (rounding_rate / tick))
        weights = _nearest_fp4(ticks * tick) * scales
    else:
        grad_scale = tl.sum(_nearest_codes(ticks * tick, half) * gradients, 1, keep_dims=True)
        ticks -= _sign(gradients) * (_sign(scales) * _round(rounding_rate / tick))
        scales -= tl.abs(scales) * _sign(grad_scale) * (scale_rate / half)
        tl.store(scales_ptr + group, scales, mask=inside)
        weights = _nearest_codes(ticks * tick, half) * _storable(scales)
    tl.store(positions_ptr + element, ticks.to(tl.int16), mask=inside)
    tl.store(weights_ptr + element, weights, mask=inside)


def sign_step(
    positions: torch.Tensor,
    scales: torch.Tensor,
    weights: torch.Tensor,
    gradients: torch.Tensor,
    half: torch.Tensor,
    rounding_rate: float,
    scale_rate: float,
    is_fp4: bool = False,
) -> None:
    if not all(tensor.is_contiguous() for tensor in (positions, scales, weights, gradients)):
        raise ValueError("sign_step takes contiguous tensors")
    groups, group_size = scales[0].numel(), positions.shape[-1] // scales.shape[-1]
    at_once = 2048 // group_size
    _sign_step_kernel[triton.cdiv(groups, at_once), len(positions)](
        positions, scales, weights, gradients, half, rounding_rate, scale_rate, groups,
        GROUP=group_size, GROUPS=at_once, FP4=is_fp4,
    )  # fmt: skip


@triton.jit
def _nvfp4_kernel(weights_ptr, peak_ptr, packed_ptr, scale_bytes_ptr, global_ptr, groups, GROUPS: tl.constexpr):
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    inside = group < groups
    values = tl.load(weights_ptr + group * 16 + tl.arange(0, 16)[None, :], mask=inside, other=0.0).to(tl.float32)
    overall = tl.div_rn(tl.maximum(tl.load(peak_ptr).to(tl.float32), _SMALLEST_PEAK), _LARGEST_FP4 * _LARGEST_E4M3)
    tl.store(global_ptr, overall, mask=tl.program_id(0) == 0)

    # E4M3 by arithmetic, since cards before SM89 have no such type: eight steps an octave.
    wanted = tl.div_rn(tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), overall), _LARGEST_FP4)
    wanted = tl.minimum(tl.maximum(wanted, _SMALLEST_E4M3), _LARGEST_E4M3)
    octave = _power_below(wanted)
    steps = _round(tl.div_rn(wanted, octave) * 8)
    scale_bytes = (octave.to(tl.int32, bitcast=True) >> 20) - 8 * 121 + steps.to(tl.int32)
    tl.store(scale_bytes_ptr + group, scale_bytes.to(tl.uint8), mask=inside)

    size = _nearest_fp4(tl.div_rn(tl.abs(values), steps * octave * 0.125 * overall))
    index = tl.minimum(tl.minimum(2 * size, size + 2), size * 0.5 + 4).to(tl.int32)
    even, odd = tl.split(tl.reshape(index | ((values.to(tl.int32, bitcast=True) >> 28) & 8), [GROUPS, 8, 2]))
    tl.store(packed_ptr + group * 8 + tl.arange(0, 8)[None, :], (even | (odd << 4)).to(tl.uint8), mask=inside)


def round_to_fp4(weight: torch.Tensor, scaling: Scaling) -> Fp4Weight:
    if scaling is not nvfp4.SCALING:
        return fp4.round_to_nearest(weight, scaling)
    rows, columns = weight.shape
    packed, scale_bytes = (weight.new_empty(rows, columns // size, dtype=torch.uint8) for size in (2, 16))
    peak, overall = torch.linalg.vector_norm(weight, torch.inf), weight.new_empty((), dtype=torch.float32)
    _nvfp4_kernel[(triton.cdiv(scale_bytes.numel(), 256),)](
        weight.contiguous(), peak, packed, scale_bytes, overall, scale_bytes.numel(), GROUPS=256
    )
    return Fp4Weight(packed, scale_bytes, overall, scaling)
