"""The block types of GGUF files, which m3q only reads. A matrix is one tensor of bytes, with a row for each row.

The `gguf` package decodes them. It is imported on first use, since vLLM's workers load this table too.
"""

from dataclasses import dataclass

import numpy as np
import torch

from m3q.formats.base import Format, Parts, Scheme, Shape, Specs, TensorSpec

_KINDS = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)


@dataclass(frozen=True)
class Ggml(Format):
    """Its bit width counts the scales, which lie among the codes."""

    kind: str

    group_size = 0

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"GGUF {self.kind}"

    @property
    def suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (f"ggml_{self.kind.lower()}",)

    @property
    def bit_widths(self) -> tuple[float, ...]:  # type: ignore[override]
        weights, size = self._block_sizes
        return (8 * size / weights,)

    @property
    def _block_sizes(self) -> tuple[int, int]:
        """Weights, and bytes."""
        import gguf

        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]

    def scheme_of(self, shape: Shape, specs: Specs) -> Scheme:
        return self.scheme()

    def layout(self, shape: Shape, scheme: Scheme, found: Specs) -> dict[str, TensorSpec]:
        weights, size = self._block_sizes
        return {self.suffixes[0]: TensorSpec("U8", (*shape[:-1], shape[-1] * size // weights))}

    def decode(self, parts: Parts) -> torch.Tensor:
        import gguf

        blocks = parts[self.suffixes[0]]
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[self.kind])
        return torch.from_numpy(values).to(blocks.device)

    def block(self, scheme: Scheme) -> tuple[int, int]:
        return 1, self._block_sizes[0]


GGML_FORMATS = {kind: Ggml(kind) for kind in _KINDS}
