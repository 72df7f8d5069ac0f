"""A quantized checkpoint's weights in F32, decoded from the formats' definitions with no help from m3q or vLLM."""

import json
import shutil

import torch

from tests import tiny
from tests.formats.trellis_page import decode_as_the_page_says

_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_MATRICES = (
    "_proj.weight",
    "_linear.weight",
    ".w1.weight",
    ".w2.weight",
    ".w3.weight",
    "lm_head.weight",
    "embed_tokens.weight",
)
_GRANITE_STACKS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}
# As a share of the matrix's norm. Two bits lose about 0.4; a misplaced matrix or an inverted scale, 1 or more.
_LARGEST_ROUNDING_ERROR = 0.6


def _scaled(codes, scales):
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)


def _symmetric_gptq(words, scales, columns):
    bits = len(words) * 32 // columns
    streams = [int.from_bytes(column.tobytes(), "little") for column in words.T.numpy()]
    codes = torch.tensor([[(stream >> bits * i) % 2**bits for i in range(columns)] for stream in streams])
    return _scaled(codes - 2 ** (bits - 1), scales.T.float())


def with_trellises_decoded(folder):
    """Every tensor, with a plain `weight` in place of each trellis matrix's three."""
    tensors, section = tiny.read(folder), json.loads((folder / "config.json").read_text()).get("quantization_config")
    for module in [name.removesuffix(".rings") for name in tensors if name.endswith(".rings")]:
        scales = (tensors.pop(f"{module}.{side}_scales").float().numpy() for side in ("row", "column"))
        decoded = decode_as_the_page_says(tensors.pop(f"{module}.rings").numpy(), *scales, section["trellis_codebook"])
        tensors[f"{module}.weight"] = torch.from_numpy(decoded).float()
    return tensors


def _matrix(tensors, module, columns):
    def part(suffix, default=None):
        return tensors.get(f"{module}.{suffix}", default)

    if part("qweight") is not None:
        return _symmetric_gptq(part("qweight"), part("scales"), columns)
    codes, scales = part("weight_packed", part("weight")), part("weight_scale")
    if scales is None:
        return codes
    if codes.dtype == torch.uint8:
        codes = _FP4_VALUES[torch.stack([codes % 16, codes // 16], -1).flatten(1).long()]
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    return _scaled(codes.float(), scales * part("weight_scale_2", 1) / part("weight_global_scale", 1))


def _like(original, name, tensors):
    module = name.removesuffix(".weight")
    block, _, last = module.rpartition(".")
    if last not in _GRANITE_STACKS or name in tensors:
        return _matrix(tensors, module, original.shape[-1])
    experts = [[f"{block}.experts.{n}.{part}" for part in _GRANITE_STACKS[last]] for n in range(len(original))]
    return torch.stack([torch.cat([_matrix(tensors, part, original.shape[-1]) for part in each]) for each in experts])


def decoded_twin(source, quantized, dtype=torch.float32):
    """A copy of `source`, which transformers can load, with the matrices of `quantized` (in any of m3q's formats)."""
    weights, tensors = tiny.read(source), with_trellises_decoded(quantized)
    tensors |= {f"language_model.{name}": tensor for name, tensor in tensors.items()}  # for a text-only M3
    for name, original in weights.items():
        if name.endswith(_MATRICES) and "vision" not in name:
            weights[name] = _like(original, name, tensors).to(dtype)
            error = (weights[name].float() - original).norm() / original.float().norm()
            assert error < _LARGEST_ROUNDING_ERROR, f"{name} is not a rounding of the source's"
    twin = shutil.copytree(source, quantized.with_name(f"{quantized.name}-decoded"))
    tiny.save(twin, weights)
    return twin
