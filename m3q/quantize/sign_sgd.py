"""SignSGD: AutoRound's sign-gradient descent on rounding and clipping, for a batch of experts at once.

Given the routing, experts are independent, so each gets as many tokens a step as any other. The gradients are
written out: autograd would keep several copies of every weight.
"""

from types import ModuleType

import torch

from m3q.formats.quantizer import FIXED_POINT_HALF, FusedQuantizer
from m3q.models.activation import Activation
from m3q.quantize.ldlq import Rounding

# Error feedback leaves roundings that cancel each other, and the noise of small batches would undo that. So
# positions start halfway to their codes, and all steps together cover a distance that grows with the root of
# their number: noise alone stays four deviations short of the next code, and a steady gradient gets there.
_START_OFFSET = 0.5
_ROUNDING_TRAVEL = 0.055  # in codes
_SCALE_TRAVEL = 0.0175  # in codes, for the end of a group's range


class _Matrices:
    def __init__(self, start: Rounding, dtype: torch.dtype) -> None:
        assert isinstance(start.quantizer, FusedQuantizer)
        self.quantizer, self.scales = start.quantizer, start.scales.clone()
        self._per_code = FIXED_POINT_HALF / self.quantizer.half.view(-1, 1, 1)
        codes, reach = self.quantizer.nearest(start.positions), self.quantizer.spacing(start.positions) / 2
        self.weights = (codes.unflatten(-1, (self.scales.shape[-1], -1)) * self.scales[..., None]).flatten(-2).to(dtype)
        positions = codes.add_((start.positions - codes).clamp_(-reach, reach), alpha=_START_OFFSET)
        self.positions = positions.mul_(self._per_code).round_().to(torch.int16)

    def rounding(self) -> Rounding:
        return Rounding(self.positions / self._per_code, self.scales, self.quantizer)


class SignSGD:
    def __init__(
        self,
        gate_up: Rounding,
        down: Rounding,
        activation: Activation,
        output_hessian: torch.Tensor,
        steps: int,
        kernels: ModuleType,
    ) -> None:
        """`output_hessian` weighs errors in the experts' outputs, and its type is the one to compute in."""
        self._gate_up, self._down = _Matrices(gate_up, output_hessian.dtype), _Matrices(down, output_hessian.dtype)
        self._activation, self._output_hessian, self._kernels = activation, output_hessian, kernels
        self._steps, self._steps_left = steps, steps

    def roundings(self) -> tuple[Rounding, Rounding]:
        return self._gate_up.rounding(), self._down.rounding()

    def output(self, member: int, inputs: torch.Tensor) -> torch.Tensor:
        return self._activation(inputs @ self._gate_up.weights[member].T) @ self._down.weights[member].T

    def gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of `error · output_hessian · error / 2` by gate+up and by down, for `[experts, tokens, hidden]`."""
        gate_up = inputs @ self._gate_up.weights.mT
        intermediate = self._kernels.activate(gate_up, self._activation)
        grad_output = torch.baddbmm(targets, intermediate, self._down.weights.mT, beta=-1) @ self._output_hessian
        grad_gate_up = self._kernels.activation_gradient(gate_up, grad_output @ self._down.weights, self._activation)
        return grad_gate_up.mT @ inputs, grad_output.mT @ intermediate

    def step(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        rate = 2 * self._steps_left / (self._steps**0.5 * (self._steps + 1))  # falls linearly
        self._steps_left -= 1
        for matrices, gradient in zip((self._gate_up, self._down), self.gradients(inputs, targets), strict=True):
            state = matrices.positions, matrices.scales, matrices.weights
            rates = rate * _ROUNDING_TRAVEL, rate * _SCALE_TRAVEL
            matrices.quantizer.sign_step(state, gradient, rates)
