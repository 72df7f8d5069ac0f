"""The real MiniMax checkpoints without their weights: each one's config, and the tensors that follow from it.

The names and layouts are written out here, and owe nothing to m3q's tables of families and formats.
"""

import json
import math
import random

from benchmarks.generate import write_hollow_shard
from m3q.checkpoint.writer import write_index
from m3q.formats.base import TensorSpec

M2, M3, M3_MXFP8, FLASH = "MiniMax-M2.7", "MiniMax-M3", "MiniMax-M3-MXFP8", "MiniMax-M3.1-Flash"
NVIDIA_M2 = "nvidia-MiniMax-M2.7-NVFP4"
# Tensors, and bytes of tensor data, in the official releases.
TOTALS = {
    M2: (96_103, 230_121_630_720),
    M3: (23_416, 854_172_958_720),
    M3_MXFP8: (45_838, 443_742_085_120),
    FLASH: (89_632, 250_103_411_200),
}


def config(name):
    """A release's config, without the fields that only training or the image processor reads."""
    return {M2: _m2, NVIDIA_M2: _nvidia_m2, M3: _m3, M3_MXFP8: _m3_mxfp8, FLASH: _flash}[name]()


def _shared_by_m2_and_m3():
    return {
        **{"vocab_size": 200_064, "tie_word_embeddings": False, "rms_norm_eps": 1e-6},
        **{"head_dim": 128, "rotary_dim": 64, "rope_theta": 5_000_000, "use_qk_norm": True},
        **{"scoring_func": "sigmoid", "use_routing_bias": True},
    }


def _m2():
    return _shared_by_m2_and_m3() | {
        **{"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"], "dtype": "bfloat16"},
        **{"num_hidden_layers": 62, "hidden_size": 3072, "max_position_embeddings": 204_800},
        **{"num_attention_heads": 48, "num_key_value_heads": 8, "qk_norm_type": "per_layer"},
        **{"attn_type_list": [1] * 62, "hidden_act": "silu"},
        **{"num_local_experts": 256, "num_experts_per_tok": 8},
        **{"intermediate_size": 1536, "shared_intermediate_size": 0},
        **{"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1},  # announced, but not stored
        "auto_map": {
            "AutoConfig": "configuration_minimax_m2.MiniMaxM2Config",
            "AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM",
        },
        "quantization_config": {
            **{"quant_method": "fp8", "fmt": "float8_e4m3fn", "activation_scheme": "dynamic"},
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
        },
    }


def _nvidia_m2():
    fp4 = {"type": "float", "num_bits": 4, "group_size": 16, "dynamic": False}
    kept = (f"model.layers.{layer}.{part}" for layer in range(62) for part in ("block_sparse_moe.gate", "self_attn*"))
    return _m2() | {
        **{"max_position_embeddings": 196_608, "partial_rotary_factor": 0.5, "sliding_window": None},
        **{"bos_token_id": 1, "eos_token_id": 2},
        "quantization_config": {
            **{"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", *sorted(kept)]},
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": fp4, "input_activations": dict(fp4)}},
            "kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False},
            "producer": {"name": "modelopt"},
        },
    }


def _m3_with(text_fields, first_indexer=3, image_size=2016):
    def from_layer(first):
        return [int(layer >= first) for layer in range(60)]

    merging = {"image_token_compression_method": "patch_merge", "spatial_merge_size": 2, "temporal_patch_size": 2}
    indexer = {
        **{"use_sparse_attention": True, "sparse_num_index_heads": 4, "sparse_index_dim": 128},
        **{"sparse_block_size": 128, "sparse_topk_blocks": 16, "sparse_score_type": "max"},
        **{"sparse_init_block": 0, "sparse_local_block": 1},
        **{key: from_layer(first_indexer) for key in ("sparse_attention_freq", "sparse_disable_index_value")},
    }
    text = _shared_by_m2_and_m3() | {
        **{"architectures": ["MiniMaxM3SparseForCausalLM"], "use_gemma_norm": True},
        **{"num_hidden_layers": 60, "hidden_size": 6144, "max_position_embeddings": 2**20},
        **{"num_attention_heads": 64, "num_key_value_heads": 4, "qk_norm_type": "per_head"},
        **{"partial_rotary_factor": 0.5, "attention_output_gate": False, "sparse_attention_config": indexer},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.0},
        **{"intermediate_size": 3072, "shared_intermediate_size": 3072, "dense_intermediate_size": 12_288},
        **{"moe_layer_freq": from_layer(3), "hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    }
    vision = {
        **{"model_type": "clip_vision_model", "num_hidden_layers": 32, "num_attention_heads": 16},
        **{"hidden_size": 1280, "intermediate_size": 5120, "projection_dim": 6144, "vocab_size": 32_000},
        **{"image_size": image_size, "patch_size": 14, "num_channels": 3, "vision_segment_max_frames": 4},
        **{"position_embedding_type": "rope", "rope_mode": "3d", "rope_theta": 10_000.0},
        **{"hidden_act": "gelu", "layer_norm_eps": 1e-5, "img_token_compression_config": dict(merging)},
    }
    return {
        **{"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForConditionalGeneration"]},
        **{"auto_map": {"AutoConfig": "configuration_minimax_m3_vl.MiniMaxM3VLConfig"}, "torch_dtype": "bfloat16"},
        **{"text_config": text | text_fields, "vision_config": vision, "img_token_compression_config": merging},
        **{"projector_hidden_size": 6144, "projector_hidden_act": "gelu", "multimodal_projector_bias": True},
        **{"image_token_index": 200_025, "video_token_index": 200_026, "image_seq_length": 576},
        **{"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
    }


def _mxfp8_section():
    routers = sorted(f"language_model.model.layers.{layer}.block_sparse_moe.gate" for layer in range(3, 60))
    kept = ["lm_head", "model.embed_tokens", "vision_tower", "multi_modal_projector", "patch_merge_mlp", *routers]
    return {
        "quant_method": "mxfp8",
        "weight_block_size": [1, 32],
        "activation_scheme": "dynamic",
        "ignored_layers": kept,
    }


def _m3():
    return _m3_with({"num_mtp_modules": 7, "num_nextn_predict_layers": 1})


def _m3_mxfp8():
    return _m3_with({"num_mtp_modules": 1, "dtype": "bfloat16"}) | {"quantization_config": _mxfp8_section()}


def _flash():
    section = _mxfp8_section() | {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}
    section |= {"group_size": 16, "ignored_layers": sorted(section["ignored_layers"])}
    return _m3_with({"rope_theta": 10_000_000}, first_indexer=0, image_size=672) | {"quantization_config": section}


# How a matrix of `rows` outputs and `columns` inputs is stored: each tensor's type and shape, by suffix.
def _bf16(rows, columns):
    return {"weight": TensorSpec("BF16", (rows, columns))}


def _block_fp8(rows, columns):
    scales = TensorSpec("F32", (rows // 128, columns // 128))
    return {"weight": TensorSpec("F8_E4M3", (rows, columns)), "weight_scale_inv": scales}


def _mxfp8(rows, columns):
    scales = TensorSpec("U8", (rows, columns // 32))
    return {"weight": TensorSpec("F8_E4M3", (rows, columns)), "weight_scale_inv": scales}


def _nvfp4(rows, columns, suffixes=("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")):
    codes, scales = TensorSpec("U8", (rows, columns // 2)), TensorSpec("F8_E4M3", (rows, columns // 16))
    return dict(zip(suffixes, (codes, scales, TensorSpec("F32", ()), TensorSpec("F32", ())), strict=True))


def _modelopt_nvfp4(rows, columns):
    return _nvfp4(rows, columns, ("weight", "weight_scale", "weight_scale_2", "input_scale"))


def _gptq(rows, columns, bits):
    return {
        "qweight": TensorSpec("I32", (columns * bits // 32, rows)),
        "qzeros": TensorSpec("I32", (columns // 128, rows * bits // 32)),
        "scales": TensorSpec("F16", (columns // 128, rows)),
    }


def specs(name):
    """Every tensor of a release, by name."""
    of_experts, of_others = {
        M2: (_block_fp8, _block_fp8),
        NVIDIA_M2: (_modelopt_nvfp4, _bf16),
        M3: (_bf16, _bf16),
        M3_MXFP8: (_mxfp8, _mxfp8),
        FLASH: (_nvfp4, _mxfp8),
    }[name]
    tensors, matrices = _official(config(name))
    for module, shape in matrices.items():
        tensors |= _under(module, (of_experts if ".experts." in module else of_others)(*shape))
    return tensors


def _under(prefix, named):
    return {f"{prefix}.{name}": value for name, value in named.items()}


def _official(config):
    """The tensors that no release quantizes, and the shapes of the decoder's matrices by module."""
    text, scope = (config["text_config"], "language_model.") if "text_config" in config else (config, "")
    table = TensorSpec("BF16", (text["vocab_size"], text["hidden_size"]))
    tensors = {f"{scope}model.embed_tokens.weight": table, f"{scope}lm_head.weight": table}
    tensors[f"{scope}model.norm.weight"], matrices = TensorSpec("BF16", (text["hidden_size"],)), {}
    for number in range(text["num_hidden_layers"]):
        plain, shapes = _layer(text, number)
        tensors |= _under(f"{scope}model.layers.{number}", plain)
        matrices |= _under(f"{scope}model.layers.{number}", shapes)
    return tensors | (_vision(config) if scope else {}), matrices


def _layer(text, number):
    hidden, head, experts = text["hidden_size"], text["head_dim"], text["num_local_experts"]
    queries, keys = head * text["num_attention_heads"], head * text["num_key_value_heads"]

    def mlp(width, names=("gate_proj", "up_proj", "down_proj")):
        return dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True))

    attention = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    attention["o_proj"] = hidden, queries
    norms = (
        {"q_norm": head, "k_norm": head} if text["qk_norm_type"] == "per_head" else {"q_norm": queries, "k_norm": keys}
    )
    if (indexer := text.get("sparse_attention_config")) and indexer["sparse_attention_freq"][number]:
        width, heads = indexer["sparse_index_dim"], indexer["sparse_num_index_heads"]
        attention |= {"index_q_proj": (heads * width, hidden), "index_k_proj": (width, hidden)}
        norms |= {"index_q_norm": width, "index_k_norm": width}
    norms = _under("self_attn", norms) | {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    tensors = {f"{name}.weight": TensorSpec("BF16", (size,)) for name, size in norms.items()}
    matrices = _under("self_attn", attention)
    if "moe_layer_freq" in text and not text["moe_layer_freq"][number]:
        return tensors, matrices | _under("mlp", mlp(text["dense_intermediate_size"]))

    tensors["block_sparse_moe.gate.weight"] = TensorSpec("F32", (experts, hidden))
    tensors["block_sparse_moe.e_score_correction_bias"] = TensorSpec("F32", (experts,))
    if text["shared_intermediate_size"]:
        matrices |= _under("block_sparse_moe.shared_experts", mlp(text["shared_intermediate_size"]))
    for expert in range(experts):
        matrices |= _under(f"block_sparse_moe.experts.{expert}", mlp(text["intermediate_size"], ("w1", "w3", "w2")))
    return tensors, matrices


def _vision(config):
    vision, merging = config["vision_config"], config["img_token_compression_config"]
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    hidden, projected = config["text_config"]["hidden_size"], config["projector_hidden_size"]
    layer = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    modules = {"vision_tower.vision_model.pre_layrnorm": (width,)}
    for number in range(vision["num_hidden_layers"]):
        modules |= _under(f"vision_tower.vision_model.encoder.layers.{number}", layer)
    merged = hidden * merging["spatial_merge_size"] ** 2
    for name, inputs in (("multi_modal_projector", width), ("patch_merge_mlp", merged)):
        modules |= _under(name, {"linear_1": (projected, inputs), "linear_2": (hidden, projected)})

    kernel = width, vision["num_channels"], merging["temporal_patch_size"], patch, patch
    tensors = {"vision_tower.vision_model.embeddings.patch_embedding.weight": TensorSpec("F32", kernel)}
    for module, shape in modules.items():
        tensors |= _under(module, {"weight": TensorSpec("BF16", shape), "bias": TensorSpec("BF16", shape[:1])})
    return tensors


# From official names to transformers', in this order.
_RESAVED = {
    "language_model.model.": "model.language_model.",
    "language_model.lm_head": "lm_head",
    "block_sparse_moe.e_score": "mlp.gate.e_score",
    "block_sparse_moe": "mlp",
    "self_attn.index_": "self_attn.indexer.",
    **{".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"},
    "vision_tower.vision_model": "model.vision_tower",
    "embeddings.patch_embedding": "embeddings.proj",
    "encoder.layers": "layers",
    "multi_modal_projector": "model.multi_modal_projector",
    "patch_merge_mlp.": "model.multi_modal_projector.merge_",
}
_STORED_TWICE = ("language_model.lm_head", "vision_tower", "patch_merge_mlp")


def _resaved(name):
    for old, new in _RESAVED.items():
        name = name.replace(old, new)
    return name


def published():
    """The config and tensors of the published 3.2-bit M3. Its bit widths are not all known, so they are drawn."""
    plain, matrices = _official(config(M3))
    tensors = {_resaved(name): spec for name, spec in plain.items()}
    tensors |= {name: spec for name, spec in plain.items() if name.startswith(_STORED_TWICE)}
    by_module = {r".*model\.language_model\.layers\.[3-59]\.mlp\.gate.*": {"data_type": "float"}}
    for official, (rows, columns) in matrices.items():
        module = _resaved(official)
        if ".indexer." in module:
            tensors |= _under(module, _bf16(rows, columns))
        elif not official.endswith("up_proj"):  # outside the routed experts, up is stored below gate
            if official.endswith("gate_proj"):
                module, rows = module.replace("gate_proj", "gate_up_proj"), 2 * rows
            draw = random.Random(module.replace(".up_proj", ".gate_proj"))
            by_module[module] = {"bits": draw.choice([2, 3, 4, 8]) if ".experts." in module else 4}
            tensors |= _under(module, _gptq(rows, columns, by_module[module]["bits"]))
    section = {
        **{"quant_method": "auto-round", "autoround_version": "0.13.0", "packing_format": "auto_round:auto_gptq"},
        **{"bits": 16, "data_type": "int", "sym": True, "group_size": 128, "iters": 1000, "seqlen": 512},
        **{"block_name_to_quantize": "model.language_model.layers", "extra_config": by_module},
    }
    return config(M3) | {"quantization_config": section}, tensors


def write_hollow(folder, config, specs, shards=40):
    """A checkpoint of full size in sparse files, which take no disk."""
    folder.mkdir()
    names, size = list(specs), math.ceil(len(specs) / shards)
    parts = {f"part-{start:06d}.safetensors": names[start : start + size] for start in range(0, len(names), size)}
    for shard, held in parts.items():
        write_hollow_shard(folder / shard, {name: specs[name] for name in held})
    write_index(folder, list(parts))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
