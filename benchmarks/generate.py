"""Write a checkpoint of random weights with MiniMax's real widths and only a few layers."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.writer import shard_name, write_index, write_shard
from m3q.models.roles import DENSE_KINDS, Kind, Role
from m3q.models.table import family_of

_COMMON = {"head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000, "vocab_size": 200064, "rms_norm_eps": 1e-6}


def m3_config(layers: int, **changes: Any) -> dict[str, Any]:
    text = {
        **_COMMON,
        "hidden_size": 6144,
        "intermediate_size": 3072,
        "shared_intermediate_size": 3072,
        "num_hidden_layers": layers,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "moe_layer_freq": [1] * layers,
        "sparse_attention_config": {"sparse_attention_freq": [1] * layers},
    }
    return {"model_type": "minimax_m3_vl", "text_config": text | changes}


def m2_config(layers: int, **changes: Any) -> dict[str, Any]:
    return {
        **_COMMON,
        "model_type": "minimax_m2",
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": layers,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        **changes,
    }


def _block_fp8(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale_inv": scales[:, 0, :, 0]}


def _random_parts(role: Role, shape: tuple[int, ...], config: dict[str, Any], device: str) -> dict[str, torch.Tensor]:
    if role.part == "bias":
        return {"": 16 + 0.02 * torch.randn(shape, device=device)}
    if len(shape) == 1:  # M3's norms add one to their gain
        return {".weight": torch.full(shape, float("text_config" not in config), dtype=torch.bfloat16)}
    weight = torch.randn(shape, device=device).mul_(1 if role.kind is Kind.EMBEDDING else shape[1] ** -0.5)
    if "quantization_config" in config and role.kind in DENSE_KINDS | {Kind.EXPERT}:
        return _block_fp8(weight)
    return {".weight": weight if role.kind is Kind.ROUTER else weight.bfloat16()}


def generate(folder: Path, config: dict[str, Any]) -> Path:
    torch.manual_seed(0)
    family, device = family_of(config), "cuda" if torch.cuda.is_available() else "cpu"
    shapes = list(family.architecture(config).shapes().items())
    starts = range(0, len(shapes), 96)
    shards = [shard_name(position, len(starts)) for position in range(len(starts))]
    with ThreadPoolExecutor(8) as pool:
        writes = []
        for shard, start in zip(shards, starts, strict=True):
            tensors = {
                family.name_of(role) + suffix: tensor
                for role, shape in shapes[start : start + 96]
                for suffix, tensor in _random_parts(role, shape, config, device).items()
            }
            writes.append(pool.submit(write_shard, folder / shard, tensors))
        for write in writes:
            write.result()
    write_index(folder, shards)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_random_windows(path: Path, count: int, length: int, vocab_size: int = _COMMON["vocab_size"]) -> Path:
    rows = torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


CONFIGS = {"m2": m2_config, "m3": m3_config}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()
    generate(args.folder, CONFIGS[args.family](args.layers))


if __name__ == "__main__":
    main()
