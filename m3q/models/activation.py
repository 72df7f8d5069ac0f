"""The gated activation of an expert. One formula covers SiLU and M3's clamped form."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Activation:
    """`g * sigmoid(alpha * g) * (u + beta)`, with `g = min(gate, limit)` and `u = clamp(up, ±limit)`."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    @property
    def numbers(self) -> tuple[float, float, float]:
        return float(self.alpha), float(self.beta), float(self.limit)

    @property
    def is_linear_in_up(self) -> bool:
        return not self.beta and math.isinf(self.limit)

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = self._operands(gate_up)
        return gate * torch.sigmoid(self.alpha * gate) * up

    def with_slopes(self, gate_up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The value `[..., width]`, and its derivatives by gate and by up, `[..., 2, width]`."""
        gate, up = self._operands(gate_up)
        sigmoid = torch.sigmoid(self.alpha * gate)
        swish = gate * sigmoid
        by_gate = torch.addcmul(sigmoid, swish, 1 - sigmoid, value=self.alpha) * up
        slopes = torch.stack([by_gate, swish], dim=-2)
        if math.isfinite(self.limit):
            raw_gate, raw_up = gate_up.chunk(2, dim=-1)
            slopes *= torch.stack([raw_gate <= self.limit, raw_up.abs() <= self.limit], dim=-2)
        return swish * up, slopes

    def _operands(self, gate_up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = gate_up.chunk(2, dim=-1)
        if math.isfinite(self.limit):
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.beta if self.beta else up
