"""An embedding table of packed integers. A look-up decodes only its own rows, and does not wait for the host."""

import torch

from m3q.formats import bitstream, integer
from m3q.kernels.packed import PackedMatrices


@torch.library.custom_op("m3q::embed", mutates_args=())
def _embed(ids: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bits: int, dtype: torch.dtype) -> torch.Tensor:
    if not ids.numel():
        return _empty_rows(ids, words, scales, bits, dtype)
    codes = bitstream.unpack(words[ids], bits).float().sub_(2 ** (bits - 1))
    return integer.decode(codes, scales[ids]).to(dtype)


@_embed.register_fake
def _empty_rows(
    ids: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bits: int, dtype: torch.dtype
) -> torch.Tensor:
    return words.new_empty(*ids.shape, words.shape[1] * 32 // bits, dtype=dtype)


class PackedEmbedding:
    def __init__(self, matrix: PackedMatrices, dtype: torch.dtype) -> None:
        """`matrix` is read as it was loaded, so no `PackedLinear` may repack it."""
        self._words, self._scales = matrix.words_of(0), matrix.scales[0]
        self._bits, self._dtype = matrix.widths[0], dtype

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.ops.m3q.embed(ids, self._words, self._scales, self._bits, self._dtype)
