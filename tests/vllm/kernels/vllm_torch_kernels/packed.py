"""compressed-tensors' `pack-quantized` integers. Its own library reads 3 bits as vLLM does only from 0.20."""

import torch


def decode_packed(words, scales, bits):
    """Each row of `words` is a stream of symmetric codes, least significant bit first."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(-2)
    codes = (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1) - 2 ** (bits - 1)
    return (codes.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)
