"""Plain FP4 rounding by compressed-tensors' own functions, in the order that its min-max observer calls them."""

from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


class PlainRounding:
    def __init__(self, target: str) -> None:
        self._has_global_scale = target == "nvfp4"
        self._scheme = preset_name_to_scheme(f"{target.upper()}A16", ["Linear"])
        self._compressor = BaseCompressor.get_value_from_registry(f"{target}-pack-quantized")

    def compress(self, weight: torch.Tensor) -> dict[str, Any]:
        groups = weight.unflatten(-1, (-1, self._scheme.weights.group_size))
        low, high = groups.amin(-1), groups.amax(-1)
        overall = generate_gparam(low.min(), high.max()) if self._has_global_scale else None
        scales, _ = calculate_qparams(low, high, self._scheme.weights, overall)
        parts = {"weight": weight, "weight_scale": scales}
        return self._compressor.compress(
            parts if overall is None else parts | {"weight_global_scale": overall}, self._scheme
        )

    def decompress(self, parts: dict[str, Any]) -> torch.Tensor:
        return self._compressor.decompress(parts, self._scheme)["weight"]
