"""compressed-tensors' `pack-quantized` integers. Its own library reads 3 bits as vLLM does only from 0.20."""

import torch


def _codes(words, bits):
    """Each row of `words` is a stream of codes, least significant bit first."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def decode_packed(words, scales, bits, zero_words=None):
    """Zero points, if there are any, are streams down each column."""
    zeros = 2 ** (bits - 1) if zero_words is None else _codes(zero_words.mT, bits).mT[..., None]
    codes = _codes(words, bits).unflatten(-1, (scales.shape[-1], -1)) - zeros
    return (codes * scales.float()[..., None]).flatten(-2)
