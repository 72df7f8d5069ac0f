"""Products with an unquantized matrix that is used many times."""

import torch


class PlainLinear:
    def __init__(self, weight: torch.Tensor) -> None:
        # With the matrix laid out for it once, oneDNN is 1.4 to 2 times as fast as torch's default on an AMD CPU.
        self._is_laid_out = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 256) if self._is_laid_out else weight

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._is_laid_out:
            return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, None, "none", [], "")
        return inputs @ self._weight.T
