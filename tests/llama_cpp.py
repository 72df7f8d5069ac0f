"""Write a tiny checkpoint as llama.cpp's converter would, with the `gguf` package's writer and its table of names."""

import json
import re
from collections import defaultdict

import gguf
import torch

from tests import tiny

ARCHITECTURES = {
    "minimax_m2": "minimax-m2",
    "minimax_m3_vl": "minimax-m3",
    "qwen3_moe": "qwen3moe",
    "glm4_moe": "glm4moe",
    "granitemoe": "granitemoe",
}
_KEYS = {
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("dense_intermediate_size", "intermediate_size"),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.scale": ("attention_multiplier",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "rope.freq_base": ("rope_theta",),
    "rope.dimension_count": ("rotary_dim",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_shared_count": ("n_shared_experts",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "leading_dense_block_count": ("first_k_dense_replace",),
    "nextn_predict_layers": ("num_nextn_predict_layers",),
    "attention.indexer.head_count": ("sparse_num_index_heads",),
    "attention.indexer.key_length": ("sparse_index_dim",),
    "attention.indexer.top_k": ("sparse_topk_blocks",),
    "attention.indexer.block_size": ("sparse_block_size",),
    "attention.indexer.local_blocks": ("sparse_local_block",),
}


def metadata(config):
    text = {"rms_norm_eps": 1e-5 if config["model_type"] == "glm4_moe" else 1e-6, "max_position_embeddings": 2048}
    text |= config.get("text_config", config)
    if "sparse_attention_config" in text:
        text |= text["sparse_attention_config"] | {"first_k_dense_replace": text["moe_layer_freq"].index(1)}
    if "partial_rotary_factor" in text:
        text["rotary_dim"] = int(text["head_dim"] * text["partial_rotary_factor"])
    own = {key: text[name] for key, names in _KEYS.items() for name in reversed(names) if name in text}
    own["block_count"] = text["num_hidden_layers"] + text.get("num_nextn_predict_layers", 0)
    tokenizer = tiny.tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    padding = [f"[PAD{number}]" for number in range(len(tokens), text["vocab_size"])]
    return {f"{ARCHITECTURES[config['model_type']]}.{key}": value for key, value in own.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3] + [5] * len(padding),
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }


def converted_tensors(folder, config, fused):
    architecture = ARCHITECTURES[config["model_type"]]
    # GLM's table has every name that M3 needs but its indexer's, and the package does not know M3.
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}.get(architecture, gguf.MODEL_ARCH.GLM4_MOE)
    names, stacks = gguf.get_tensor_name_map(known, 4), defaultdict(dict)
    for name, tensor in tiny.read(folder).items():
        name, tensor = name.removeprefix("language_model."), tensor.float()
        if not name.startswith(("model.", "lm_head")):
            continue
        if architecture == "minimax-m3":
            name, tensor = name.replace("block_sparse_moe", "mlp"), tensor + name.endswith("norm.weight")
            for part, own in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
                name = name.replace(own, part).replace("mlp.e_score", "mlp.gate.e_score")
        if architecture == "granitemoe" and (part := re.search(r"([qk])_proj", name)):
            heads = config["num_attention_heads" if part[1] == "q" else "num_key_value_heads"]
            tensor = tensor.view(heads, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        if indexer := re.fullmatch(r"model.layers.(\d+).self_attn.index_(.*)", name):
            stacks[f"blk.{indexer[1]}.indexer.{indexer[2]}"] = tensor
        elif halves := re.fullmatch(r"model.layers.(\d+).*input_linear.weight", name):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                stacks[f"blk.{halves[1]}.ffn_{part}_exps.weight"] = half
        elif expert := re.search(r"experts\.(\d+)\.", name):
            stacked = name.replace(expert[0], "experts.")
            stacks[names.get_name(stacked, (".weight",))][int(expert[1])] = tensor
        else:
            stacks[names.get_name(name.replace("correction_bias", "correction.bias"), (".weight", ".bias"))] = tensor
    tensors = {
        name: torch.stack([each[n] for n in range(len(each))]) if isinstance(each, dict) else each
        for name, each in stacks.items()
    }
    for name in [name for name in tensors if fused and "attn_q." in name]:
        tensors[name.replace("_q.", "_qkv.")] = torch.cat([tensors.pop(name.replace("_q.", f"_{p}.")) for p in "qkv"])
    return tensors


def write(folder, path, kind="F32", *, fused=False, split=0, keys=None, change=None):
    """`kind` is that of all matrices but the routers. With `split`, a part has so many tensors. Returns the parts."""
    config = json.loads((folder / "config.json").read_text())
    fields, tensors = metadata(config) | (keys or {}), converted_tensors(folder, config, fused)
    if change:
        change(tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    architecture = fields.pop("general.architecture", ARCHITECTURES[config["model_type"]])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        own = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)
