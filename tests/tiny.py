"""Tiny checkpoints in the official layouts, built by transformers alone and trained for a moment."""

import inspect
import json
import re
import shlex
import string

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCABULARY = 288
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
TRAINING_TEXT = inspect.getsource(shlex) + inspect.getsource(string)
_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rotary_dim": 16,
    "rope_theta": 5000000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
_TRANSFORMERS_COMMON = {
    **{key: _COMMON[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")},
    **{key: _COMMON[key] for key in ("num_experts_per_tok", "max_position_embeddings", "bos_token_id", "eos_token_id")},
    "num_hidden_layers": 3,
    "head_dim": 64,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "rope_theta": 1000000,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def m2_config(layers=2, **changes):
    return {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        **_COMMON,
        **changes,
    }


def m3_config(layers=3, **changes):
    """The first layer is dense. The indexer acts on windows longer than 32 tokens."""
    flags = [0] + [1] * (layers - 1)
    merging = {
        "image_token_compression_method": "patch_merge",
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    text = {
        **_COMMON,
        "num_hidden_layers": layers,
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "partial_rotary_factor": 0.5,
        "use_gemma_norm": True,
        "qk_norm_type": "per_head",
        "dense_intermediate_size": 256,
        "shared_intermediate_size": 128,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.0,
        "moe_layer_freq": flags,
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_index_dim": 32,
            "sparse_num_index_heads": 2,
            "sparse_topk_blocks": 2,
            "sparse_block_size": 16,
            "sparse_local_block": 1,
            "sparse_attention_freq": flags,
        },
    }
    vision = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "torch_dtype": "bfloat16",
        "text_config": {**text, **changes},
        "vision_config": {
            **vision,
            "patch_size": 2,
            "num_channels": 3,
            "layer_norm_eps": 1e-5,
            "image_size": 8,
            "img_token_compression_config": merging,
        },
        "projector_hidden_size": 64,
        "image_token_index": 286,
        "video_token_index": 287,
    }


def granite_config():
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
        **{key: _COMMON[key] for key in sizes},
    }


def qwen3_config(**changes):
    """The middle layer is dense, and the heads are wider together than the hidden size."""
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "mlp_only_layers": [1],
        "decoder_sparse_step": 1,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": None,
        **_TRANSFORMERS_COMMON,
        **changes,
    }


def glm4_config(**changes):
    """The first layer is dense, a token takes its experts from two of four groups, and a draft layer comes last."""
    return {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        **_TRANSFORMERS_COMMON,
        **changes,
    }


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def windows(count, length, seed):
    ids = torch.tensor(tokenizer()(TRAINING_TEXT, verbose=False)["input_ids"])
    starts = torch.randint(len(ids) - length, (count,), generator=torch.Generator().manual_seed(seed))
    return torch.stack([ids[start : start + length] for start in starts])


def _auto_class(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def _config(folder):
    config = AutoConfig.from_pretrained(folder)
    if config.model_type == "minimax_m2":  # older transformers ignore M2's rotary_dim, which MiniMax's own code follows
        config.rope_parameters.setdefault("partial_rotary_factor", _COMMON["rotary_dim"] / _COMMON["head_dim"])
    return config


def load(folder):
    """transformers' own reading of an unquantized checkpoint, in F32."""
    config = json.loads((folder / "config.json").read_text())
    model, report = _auto_class(config).from_pretrained(
        folder, config=_config(folder), dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    draft = f"model.layers.{config.get('num_hidden_layers')}."  # transformers knows only the releases' own numbers
    assert not report["missing_keys"] and all(name.startswith(draft) for name in report["unexpected_keys"]), report
    return model.eval()


def build(folder, config, steps=40):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = _auto_class(config).from_config(_config(folder), dtype=torch.float32, experts_implementation="eager")
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.uniform_(16.16, 16.26)  # as in M3.1-Flash, where BF16 would erase the differences
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with torch.enable_grad():
        for batch in windows(8 * steps, 32, seed=0).split(8) if steps else ():
            logits = model(input_ids=batch, use_cache=False).logits
            torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    tokenizer().save_pretrained(folder)
    tensors = official(model.state_dict(), config["model_type"])
    save(folder, tensors | (_draft_layer(tensors, config) if config.get("num_nextn_predict_layers") else {}))
    return folder


def _draft_layer(tensors, config):
    """GLM's: a layer like the last, with tensors of its own beside those."""
    last, draft = (f"model.layers.{config['num_hidden_layers'] + step}." for step in (-1, 0))
    gain = tensors["model.norm.weight"]
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), gain) | {"eh_proj": gain.diag().repeat(1, 2)}
    own |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
    layer = {name.replace(last, draft): tensor for name, tensor in tensors.items() if name.startswith(last)}
    return layer | {f"{draft}{name}.weight": tensor for name, tensor in own.items()}


_M3_RENAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head": "language_model.lm_head",
    r"self_attn\.indexer\.": "self_attn.index_",
    r"^model\.vision_tower\.embeddings\.proj": "vision_tower.vision_model.embeddings.patch_embedding",
    r"^model\.vision_tower\.layers": "vision_tower.vision_model.encoder.layers",
    r"^model\.vision_tower": "vision_tower.vision_model",
    r"^model\.multi_modal_projector\.merge_": "patch_merge_mlp.",
    r"^model\.multi_modal_projector": "multi_modal_projector",
}
_RENAMES = {
    r"mlp\.(gate\.)?e_score": "block_sparse_moe.e_score",
    r"mlp\.(gate|experts|shared_experts)\.": r"block_sparse_moe.\1.",
}
_GRANITE_RENAMES = {
    r"experts\.gate_up_proj": "input_linear.weight",
    r"experts\.down_proj": "output_linear.weight",
    r"router\.weight": "router.layer.weight",
}


def official(state, model_type):
    renames = {
        "minimax_m2": _RENAMES,
        "minimax_m3_vl": _M3_RENAMES | _RENAMES,
        "granitemoe": _GRANITE_RENAMES,
    }
    gate, up, down = ("w1", "w3", "w2") if model_type in renames else ("gate_proj", "up_proj", "down_proj")
    tensors = {}
    for name, tensor in state.items():
        for pattern, replacement in renames.get(model_type, {}).items():
            name = re.sub(pattern, replacement, name)
        if not re.search(r"moe\.gate\.weight|e_score|patch_embedding", name):
            tensor = tensor.bfloat16()
        stem = name.rpartition(".")[0]
        if name.endswith("experts.gate_up_proj"):
            for number, both in enumerate(tensor):
                tensors[f"{stem}.{number}.{gate}.weight"], tensors[f"{stem}.{number}.{up}.weight"] = both.chunk(2)
        elif name.endswith("experts.down_proj"):
            tensors |= {f"{stem}.{number}.{down}.weight": matrix for number, matrix in enumerate(tensor)}
        elif "gate_up_proj" in name:
            tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = tensor.chunk(2)
        elif not (model_type == "granitemoe" and name == "lm_head.weight"):
            tensors[name] = tensor
    return tensors


def read(folder):
    """Every tensor, through the safetensors library."""
    return {name: t for shard in sorted(folder.glob("*.safetensors")) for name, t in load_file(shard).items()}


def save(folder, tensors):
    """Replace the folder's weights with these, in two shards that cut across the layers."""
    tensors = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    for old in folder.glob("*.safetensors"):
        old.unlink()
    shard_of = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
