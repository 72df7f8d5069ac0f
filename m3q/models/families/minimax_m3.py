"""MiniMax M3 and M3.1-Flash: dense first layers, a shared expert, an attention indexer and a vision tower.

m3q never runs the tower, but must hand it on whole. transformers re-saves the config under other keys, and vLLM then
takes defaults, so it is written back in its official form.
"""

import re
from typing import Any

from m3q.errors import InputError
from m3q.formats.base import Shape
from m3q.models.activation import Activation
from m3q.models.architecture import LIMITS, Config, ConfigSchema, number_field, section, size_field
from m3q.models.families.base import Family, Serving, Vision, parser_options
from m3q.models.families.minimax_m2 import (
    MINIMAX_LAYER_NAMES,
    ROUTING_FIELDS,
    in_either_block,
    rope_fields,
    with_partial_rope,
)
from m3q.models.indexer import Indexer
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind

_TOWER = "vision_tower.vision_model"
# transformers takes these for a field that is left out, and vLLM has no default.
_VISION_DEFAULTS = {
    **{"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16, "num_hidden_layers": 32},
    **{"patch_size": 14, "num_channels": 3, "layer_norm_eps": 1e-5, "hidden_act": "gelu"},
}
_TOP_DEFAULTS = {
    **{"image_token_index": 200025, "video_token_index": 200026, "projector_hidden_size": 6144},
    **{"projector_hidden_act": "gelu", "multimodal_projector_bias": True, "patch_merge_bias": True},
    **{"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
}
_NOT_THE_TOWERS = ("text_config", "tie_word_embeddings", "merged_hidden_size")  # the last follows from other sizes
_RENAMES = {
    re.compile(pattern): official
    for pattern, official in {
        r"^model\.vision_tower\.embeddings\.proj\.": f"{_TOWER}.embeddings.patch_embedding.",
        r"^model\.vision_tower\.layers\.": f"{_TOWER}.encoder.layers.",
        r"^model\.vision_tower\.": f"{_TOWER}.",
        r"^(model\.)?multi_modal_projector\.merge_": "patch_merge_mlp.",
        r"^model\.multi_modal_projector\.": "multi_modal_projector.",
        r"\.block_sparse_moe\.": ".mlp.",  # as transformers 5.20 saves every MLP
    }.items()
}
_MLP_PARTS = (GATE, UP, GATE_UP, DOWN)


def _official_name(name: str) -> str:
    for pattern, official in _RENAMES.items():
        name = pattern.sub(official, name)
    return name


def merging(config: Config) -> dict[str, object]:
    """`img_token_compression_config`, which transformers spreads over the vision config."""
    vision = section(config, "vision_config", {})
    sizes = {key: size_field(vision, key, 2) for key in ("spatial_merge_size", "temporal_patch_size")}
    given = section(vision, "img_token_compression_config", {})
    return {"image_token_compression_method": "patch_merge", **sizes, **given}


def _shapes(config: Config) -> dict[str, Shape]:
    vision, merge = {**_VISION_DEFAULTS, **section(config, "vision_config", {})}, merging(config)
    hidden, wide = size_field(vision, "hidden_size"), size_field(vision, "intermediate_size")
    text = size_field(section(config, "text_config", config), "hidden_size")
    middle, patch = size_field(config, "projector_hidden_size", text), size_field(vision, "patch_size")

    block: dict[str, Shape] = {f"self_attn.{part}_proj": (hidden, hidden) for part in ("q", "k", "v", "out")}
    block |= {"mlp.fc1": (wide, hidden), "mlp.fc2": (hidden, wide), "layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    modules: dict[str, Shape] = {
        f"{_TOWER}.pre_layrnorm": (hidden,),
        "multi_modal_projector.linear_1": (middle, hidden),
        "multi_modal_projector.linear_2": (text, middle),
        "patch_merge_mlp.linear_1": (middle, text * size_field(merge, "spatial_merge_size") ** 2),
        "patch_merge_mlp.linear_2": (text, middle),
    }
    for layer in range(size_field(vision, "num_hidden_layers", limit=LIMITS["layers"])):
        modules |= {f"{_TOWER}.encoder.layers.{layer}.{name}": shape for name, shape in block.items()}

    kernel = (size_field(vision, "num_channels"), size_field(merge, "temporal_patch_size"), patch, patch)
    shapes: dict[str, Shape] = {f"{_TOWER}.embeddings.patch_embedding.weight": (hidden, *kernel)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _complete_config(config: Config) -> dict[str, Any]:
    top = {key: value for key, value in config.items() if key not in _NOT_THE_TOWERS}
    for key in ("image_token", "video_token"):
        top[f"{key}_index"] = top.pop(f"{key}_id", top.get(f"{key}_index", _TOP_DEFAULTS[f"{key}_index"]))
    merge = merging(config)
    sizes = {key: merge[key] for key in ("spatial_merge_size", "temporal_patch_size")}
    vision = {
        **_VISION_DEFAULTS,
        "image_size": 2016,
        "rope_theta": 10000.0,
        **sizes,
        **section(config, "vision_config", {}),
    }
    return _TOP_DEFAULTS | top | {"vision_config": vision}


M3_VISION = Vision(
    prefixes=(
        "vision_tower.",
        "multi_modal_projector.",
        "patch_merge_mlp.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    ),
    official_name=_official_name,
    shapes=_shapes,
    needed_fields=tuple(f"vision_config.{key}" for key in _VISION_DEFAULTS if key != "hidden_act"),
    complete_config=_complete_config,
    text_scope="language_model.",
    text_only_class="MiniMaxM3SparseForCausalLM",
)


# transformers builds these into its code, whatever the config says.
_FIXED = {
    **ROUTING_FIELDS,
    "hidden_act": "swigluoai",
    "swiglu_beta": 1.0,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
}
_TEXT_DEFAULTS = {"rms_norm_eps": 1e-6, "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "routed_scaling_factor": 2.0}
# The official key, to transformers' key and default.
_INDEXER_SIZES = {
    "sparse_index_dim": ("index_head_dim", 128),
    "sparse_num_index_heads": ("index_n_heads", 4),
    "sparse_topk_blocks": ("index_topk_blocks", 16),
    "sparse_block_size": ("index_block_size", 128),
}
_RESAVED_KEYS = {"layer_types", "mlp_layer_types", "index_local_blocks", *(key for key, _ in _INDEXER_SIZES.values())}
_TOP_KEYS = ("dtype", "torch_dtype", "transformers_version", "quantization_config")


def layer_flags(text: Config) -> tuple[list[int], list[int]]:
    """Which layers have experts, and which an indexer."""
    layers = size_field(text, "num_hidden_layers", limit=LIMITS["layers"])
    sparse = section(text, "sparse_attention_config", {})

    def flags(place: Config, key: str, labels_key: str, off_label: str, default: int) -> list[int]:
        labels = text.get(labels_key)
        given = [label != off_label for label in labels] if isinstance(labels, list) else place.get(key)
        if given is not None and (not isinstance(given, list) or len(given) != layers):
            raise InputError(f"config.json needs {layers} entries in {key}, one a layer. Restore the model's own.")
        return [int(bool(flag)) for flag in given or [default] * layers]

    return (
        flags(text, "moe_layer_freq", "mlp_layer_types", "dense", 1),
        flags(sparse, "sparse_attention_freq", "layer_types", "full_attention", 0),
    )


def indexer_sizes(text: Config) -> dict[str, int]:
    sparse = section(text, "sparse_attention_config", {})
    for place, key in ((sparse, "sparse_local_block"), (text, "index_local_blocks")):
        size_field(place, key, 1, least=0)
    return {key: size_field(sparse, key, size_field(text, *resaved)) for key, resaved in _INDEXER_SIZES.items()}


def _official_text(text: Config) -> dict[str, Any]:
    has_experts, has_indexer = layer_flags(text)
    sparse = {
        "use_sparse_attention": any(has_indexer),
        "sparse_disable_index_value": has_indexer,
        "sparse_score_type": "max",
        "sparse_init_block": 0,
        "sparse_local_block": text.get("index_local_blocks", 1),
        **section(text, "sparse_attention_config", {}),
        **indexer_sizes(text),
        "sparse_attention_freq": has_indexer,
    }
    shared_width = size_field(text, "shared_intermediate_size")
    return {
        **_without_resaved_keys(text),
        **{key: number_field(text, key, default) for key, default in _TEXT_DEFAULTS.items()},
        **rope_fields(text),
        **_FIXED,
        "num_experts_per_tok": size_field(text, "num_experts_per_tok", 4),
        "n_shared_experts": max(shared_width // size_field(text, "intermediate_size"), 1),
        "moe_layer_freq": has_experts,
        "sparse_attention_config": sparse,
    }


def _without_resaved_keys(part: Config) -> dict[str, Any]:
    kept = {key: value for key, value in part.items() if key not in _RESAVED_KEYS}
    if str(kept.get("model_type")).startswith("minimax_m3_vl_"):
        del kept["model_type"]
    rope = section(kept, "rope_parameters", {})
    if rope.get("rope_type", rope.get("type", "default")) in ("default", "axial"):  # scaling has no other spelling
        kept.pop("rope_parameters", None)
        kept |= {key: rope[key] for key in ("rope_theta",) if key in rope}
    return kept


def _official_config(config: Config) -> dict[str, Any]:
    text = section(config, "text_config", config)
    top = dict(config) if "text_config" in config else {key: config[key] for key in _TOP_KEYS if key in config}
    vision = _VISION_DEFAULTS | _without_resaved_keys(section(config, "vision_config", {}))
    return top | {
        "model_type": "minimax_m3_vl",
        "text_config": _official_text(text),
        "vision_config": vision | {"img_token_compression_config": merging(config)},
    }


_TEXT_FIELDS = (
    *(_FIXED.keys() - {"swiglu_beta"}),  # the official config leaves that to vLLM's default, which is right
    *_TEXT_DEFAULTS,
    *("rope_theta", "partial_rotary_factor", "rotary_dim", "num_experts_per_tok", "n_shared_experts", "moe_layer_freq"),
    *(f"sparse_attention_config.{key}" for key in (*_INDEXER_SIZES, "sparse_local_block", "sparse_attention_freq")),
)
M3_SERVING = Serving(
    model_class="MiniMaxM3SparseForConditionalGeneration",
    official_config=_official_config,
    needed_fields=(
        "model_type",
        "vision_config.img_token_compression_config",
        *sorted(f"text_config.{field}" for field in _TEXT_FIELDS),
    ),
    optional_fields=("text_config.swiglu_beta",),
    unread_formats=("block FP8",),  # its loader renames the scales as MXFP8's, and then finds no place for them
    options=(("--block-size", "128"), *parser_options("minimax_m3", "minimax_m3")),
)


def _activation(text: Config) -> Activation:
    alpha, limit = (number_field(text, key, _TEXT_DEFAULTS[key]) for key in ("swiglu_alpha", "swiglu_limit"))
    return Activation(alpha=alpha, beta=1.0, limit=limit)


def _indexer(text: Config) -> Indexer | None:
    sizes, sparse = indexer_sizes(text), section(text, "sparse_attention_config", {})
    if not (layers := tuple(layer for layer, flag in enumerate(layer_flags(text)[1]) if flag)):
        return None
    return Indexer(
        layers=layers,
        heads=sizes["sparse_num_index_heads"],
        head_size=sizes["sparse_index_dim"],
        block_size=sizes["sparse_block_size"],
        kept_blocks=sizes["sparse_topk_blocks"],
        local_blocks=sparse.get("sparse_local_block", text.get("index_local_blocks", 1)),
        norm_epsilon=number_field(text, "rms_norm_eps", _TEXT_DEFAULTS["rms_norm_eps"]),
    )


def _transformers_config(text: Config, length: int) -> Config:
    config, indexer = with_partial_rope(text), _indexer(text)
    if indexer and length <= indexer.reach:
        # The indexer would keep every block, so causal attention is exact, and it needs no dense mask.
        config["layer_types"] = ["full_attention"] * size_field(text, "num_hidden_layers")
    return config


MINIMAX_M3 = Family(
    title="MiniMax M3 and M3.1-Flash",
    model_types=("minimax_m3_vl", "minimax_m3_vl_text"),
    schema=ConfigSchema(
        aliases={
            "experts": ("num_local_experts", "num_experts"),
            "rotary_size": ("rotary_dim",),
            "dense_width": ("dense_intermediate_size",),
            "shared_width": ("shared_intermediate_size",),
            "routed_gain": ("routed_scaling_factor",),
        },
        defaults={
            **_TEXT_DEFAULTS,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts_per_tok": 4,
            "max_position_embeddings": 524288,
            "attention_output_gate": False,
        },
        qk_norm="head",
        has_router_bias=True,
        moe_layers=lambda text, layers: (layer for layer, flag in enumerate(layer_flags(text)[0]) if flag),
        activation=_activation,
        indexer=_indexer,
    ),
    text_model="MiniMaxM3VLTextModel",
    transformers_config=_transformers_config,
    layer_names={
        **MINIMAX_LAYER_NAMES,
        **{
            (Kind.INDEXER, part): (f"self_attn.index_{name}", f"self_attn.indexer.{name}")
            for part, name in {"q": "q_proj", "k": "k_proj", "q_norm": "q_norm", "k_norm": "k_norm"}.items()
        },
        **{(Kind.DENSE_MLP, part): in_either_block(f"{part}_proj")[::-1] for part in _MLP_PARTS},
        **{(Kind.SHARED_EXPERT, part): in_either_block(f"shared_experts.{part}_proj") for part in _MLP_PARTS},
    },
    text_prefixes=("language_model.model.", "model.language_model.", "model."),
    head_names=("language_model.lm_head", "lm_head"),
    serving=M3_SERVING,
    vision=M3_VISION,
    norm_offset=1.0,
    has_f32_routers=True,
    thinking_tags=("<mm:think>", "</mm:think>"),
)
