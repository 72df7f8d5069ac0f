"""Undo llama.cpp's conversion of the tensors: its names, its stacks, its fused QKV, and its two changes of values."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.gguf.header import FETCH_AGAIN, Tensor
from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.reader import MAX_TENSORS, Checkpoint, Restore
from m3q.errors import InputError

_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_STACK = re.compile(r"ffn_(gate|up|down)_exps\.weight")
_PARTS = ("gate", "up", "down")
_TOP_NAMES = {"token_embd.weight": "model.embed_tokens", "output_norm.weight": "model.norm", "output.weight": "lm_head"}
# To modules' names. `{moe}` is the block that holds the experts.
_LAYER_NAMES = {
    "attn_norm.weight": "input_layernorm",
    "ffn_norm.weight": "post_attention_layernorm",
    "post_attention_norm.weight": "post_attention_layernorm",
    "attn_output.weight": "self_attn.o_proj",
    "ffn_gate_inp.weight": "{moe}.{router}",
    "exp_probs_b.bias": "{moe}.gate.e_score_correction_bias",
    **{f"attn_{part}.weight": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}.bias": f"self_attn.{part}_proj.bias" for part in "qkv"},
    **{f"attn_{part}_norm.weight": f"self_attn.{part}_norm" for part in "qk"},
    **{f"indexer.{part}_{kind}.weight": f"self_attn.index_{part}_{kind}" for part in "qk" for kind in ("proj", "norm")},
    **{f"ffn_{part}.weight": f"mlp.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_shexp.weight": f"{{moe}}.shared_experts.{part}_proj" for part in _PARTS},
}


def as_checkpoint(path: Path, config: dict[str, Any], found: Mapping[str, Tensor]) -> Checkpoint:
    """Each matrix, and each expert's, is a run of bytes in the file, under a name that its family knows."""
    if sum(math.prod(tensor.shape[:-2]) for tensor in found.values()) > MAX_TENSORS:
        raise InputError(f"{path} claims more than the limit of {MAX_TENSORS:,} matrices. {FETCH_AGAIN}")
    tensors: dict[str, StoredTensor] = {}
    restore: dict[str, Restore] = {}
    for name, tensor in found.items():
        for module, stored in _modules(name, tensor.stored, config):
            full = module if module.endswith("bias") and tensor.suffix == "weight" else f"{module}.{tensor.suffix}"
            if tensors.setdefault(full, stored) is not stored:
                raise InputError(f"{path} holds {name}, and the same weight under another name. {FETCH_AGAIN}")
            if undo := _restoring(module, config):
                restore[full] = undo
    return Checkpoint(path, config, tensors, restore=restore)


def _modules(name: str, stored: StoredTensor, config: Mapping[str, Any]) -> Iterator[tuple[str, StoredTensor]]:
    if name in _TOP_NAMES:
        yield _TOP_NAMES[name], stored
        return
    layer, relative = match.groups() if (match := _LAYER.fullmatch(name)) else ("", "")
    moe, router = ("block_sparse_moe", "router") if config["model_type"] == "granitemoe" else ("mlp", "gate")
    prefix, shape = f"model.layers.{layer}", stored.spec.shape
    if (stack := _STACK.fullmatch(relative)) and len(shape) == 3:
        for number in range(shape[0]):
            matrix = stored.part(number * shape[1] * shape[2], shape[1:])
            yield f"{prefix}.{moe}.experts.{number}.{stack[1]}_proj", matrix
    elif relative in ("attn_qkv.weight", "attn_qkv.bias"):
        counts = [config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value", "key_value")]
        for part, piece in zip("qkv", _cut(name, stored, counts), strict=True):
            yield from _modules(name.replace("qkv", part), piece, config)
    elif relative in _LAYER_NAMES:
        yield f"{prefix}.{_LAYER_NAMES[relative].format(moe=moe, router=router)}", stored
    elif relative.startswith("nextn."):  # of a draft layer, which is not run
        yield f"{prefix}.{relative.removesuffix('.weight')}", stored
    else:
        raise InputError(
            f"{stored.shard} holds {name}, which has no place in the models that m3q runs, and leaving it out could "
            "change the results."
        )


def _cut(name: str, stored: StoredTensor, counts: list[int]) -> Iterator[StoredTensor]:
    """Into pieces of so many rows."""
    rows, *rest = stored.spec.shape
    if sum(counts) != rows:
        raise InputError(f"{name} in {stored.shard} has other rows than the header calls for. {FETCH_AGAIN}")
    first = 0
    for count in counts:
        yield stored.part(first * math.prod(rest), (count, *rest))
        first += count


def _restoring(module: str, config: Mapping[str, Any]) -> Restore | None:
    if config["model_type"] == "granitemoe" and module.endswith(("q_proj", "k_proj")):
        return partial(_unpaired, config["head_dim"])
    if config["model_type"] == "minimax_m3_vl_text" and module.endswith("norm"):
        return _less_one
    return None


def _unpaired(head_size: int, rows: torch.Tensor) -> torch.Tensor:
    """llama.cpp rotates neighbouring channels of a head together, and transformers its two halves."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _less_one(gains: torch.Tensor) -> torch.Tensor:
    """M3's norms add one to their gains, and llama.cpp stores the sum."""
    return gains - 1
