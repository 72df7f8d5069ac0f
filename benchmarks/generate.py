"""Write a checkpoint of random weights with MiniMax's real widths and only a few layers."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks.texts import write_windows
from m3q.checkpoint.writer import shard_name, stream_shard, write_index, write_shard
from m3q.configs.plan import UNQUANTIZED
from m3q.configs.quantization import MIXED
from m3q.formats import gptq
from m3q.formats.base import DTYPES, TensorSpec
from m3q.formats.table import INT, PLAIN
from m3q.models.dialects.auto_round import auto_round_config
from m3q.models.families.table import family_of
from m3q.models.roles import DENSE_KINDS, Kind, Role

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


def write_hollow_shard(path: Path, specs: Mapping[str, TensorSpec]) -> None:
    """A shard of full size in a sparse file, which takes no disk."""
    header, end = {}, 0
    for name, spec in specs.items():
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [end, end := end + spec.nbytes]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def generate_packed(folder: Path, config: dict[str, Any], bits: Callable[[Role], int], hollow: bool = False) -> Path:
    """An AutoRound checkpoint of random codes, with `bits(role)` for each expert and dense matrix."""
    family, schemes, zeros, layers = family_of(config), {}, {}, defaultdict(dict)
    for role, shape in family.architecture(config).shapes().items():
        parts = {"weight": TensorSpec("F32" if role.kind is Kind.ROUTER else "BF16", shape)}
        if role.kind in DENSE_KINDS | {Kind.EXPERT} and bits(role) < UNQUANTIZED:
            schemes[family.name_of(role)] = scheme = INT.scheme(bits(role), 128)
            zeros[family.tensor_name(role, "qzeros")], parts = (shape, scheme), scheme.layout(shape)
        elif role.layer is not None and len(shape) == 2:
            schemes[family.name_of(role)] = PLAIN
        layers[role.layer] |= {family.tensor_name(role, suffix): spec for suffix, spec in parts.items()}

    @cache
    def random(spec: TensorSpec) -> torch.Tensor:
        return torch.rand(spec.shape).mul_(2**31 if spec.dtype == "I32" else 0.001).to(DTYPES[spec.dtype])

    folder.mkdir(exist_ok=True)
    specs = {name: spec for layer in layers.values() for name, spec in layer.items()}
    shards = {shard_name(place, len(layers)): layer for place, layer in enumerate(layers.values())}
    for shard, layer in shards.items():
        if hollow:
            write_hollow_shard(folder / shard, layer)
        else:
            stream_shard(
                folder / shard, layer, lambda n: gptq.symmetric_zeros(*zeros[n]) if n in zeros else random(specs[n])
            )
    write_index(folder, list(shards))
    declared = {"quantization_config": auto_round_config(MIXED, schemes, family.layers_prefix)}
    official = family.serving.official_config(config) | {"architectures": [family.serving.model_class]}
    (folder / "config.json").write_text(json.dumps(official | declared))
    Tokenizer(WordLevel({"end": 0}, "end")).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def write_random_windows(path: Path, count: int, length: int, vocab_size: int = _COMMON["vocab_size"]) -> Path:
    return write_windows(path, torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0)))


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
