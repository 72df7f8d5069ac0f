"""AutoRound's sign-gradient descent on rounding and clipping, for a batch of experts at once.

Given the routing, experts are independent, so each gets as many tokens a step as any other. The gradients are
written out: autograd would keep several copies of every weight.
"""

from types import ModuleType

import torch

from m3q.formats import integer
from m3q.models.activation import Activation
from m3q.tuning.feedback import Rounding
from m3q.tuning.rounding import FIXED_POINT_HALF

# Error feedback leaves roundings that cancel each other, and the noise of small batches would undo that. So
# positions start halfway to their codes, and all steps together cover a distance that grows with the root of
# their number: noise alone stays four deviations short of the next code, and a steady gradient gets there.
_START_OFFSET = 0.5
_ROUNDING_TRAVEL = 0.055  # in codes
_SCALE_TRAVEL = 0.0175  # in codes, for the end of a group's range


class _Matrices:
    def __init__(self, start: Rounding, dtype: torch.dtype) -> None:
        self.grid, self.scales = start.grid, start.scales.clone()
        self._per_code = FIXED_POINT_HALF / self.grid.half.view(-1, 1, 1)
        codes, reach = self.grid.nearest(start.positions), self.grid.spacing(start.positions) / 2
        self.weights = integer.decode(codes, start.scales).to(dtype)
        positions = codes.add_((start.positions - codes).clamp_(-reach, reach), alpha=_START_OFFSET)
        self.positions = positions.mul_(self._per_code).round_().to(torch.int16)

    def rounding(self) -> Rounding:
        return Rounding(self.positions / self._per_code, self.scales, self.grid)


class Descent:
    def __init__(
        self,
        gate_up: Rounding,
        down: Rounding,
        activation: Activation,
        metric: torch.Tensor,
        steps: int,
        kernels: ModuleType,
    ) -> None:
        """`metric` weighs errors in the experts' outputs, and its type is the one to compute in."""
        self._gate_up, self._down = _Matrices(gate_up, metric.dtype), _Matrices(down, metric.dtype)
        self._activation, self._metric, self._kernels = activation, metric, kernels
        self._steps, self._steps_left = steps, steps

    def roundings(self) -> tuple[Rounding, Rounding]:
        return self._gate_up.rounding(), self._down.rounding()

    def output(self, member: int, inputs: torch.Tensor) -> torch.Tensor:
        return self._activation(inputs @ self._gate_up.weights[member].T) @ self._down.weights[member].T

    def gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of `error · metric · error / 2` by gate+up and by down, for `[experts, tokens, hidden]`."""
        gate_up = inputs @ self._gate_up.weights.mT
        middle = self._kernels.activate(gate_up, self._activation)
        by_output = torch.baddbmm(targets, middle, self._down.weights.mT, beta=-1) @ self._metric
        by_gate_up = self._kernels.activation_gradient(gate_up, by_output @ self._down.weights, self._activation)
        return by_gate_up.mT @ inputs, by_output.mT @ middle

    def step(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        rate = 2 * self._steps_left / (self._steps**0.5 * (self._steps + 1))  # falls linearly
        self._steps_left -= 1
        for matrices, gradient in zip((self._gate_up, self._down), self.gradients(inputs, targets), strict=True):
            state = matrices.positions, matrices.scales, matrices.weights
            rates = rate * _ROUNDING_TRAVEL, rate * _SCALE_TRAVEL
            self._kernels.sign_step(*state, gradient, matrices.grid.half, *rates, matrices.grid.is_fp4)
