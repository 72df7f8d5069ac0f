"""The names and shapes of M3's vision tower. m3q never runs it, but must hand it on whole."""

import re
from typing import Any

from m3q.formats.spec import Shape
from m3q.models.architecture import LIMITS, Config, section, size_field
from m3q.models.serving import Vision

_TOWER = "vision_tower.vision_model"
# transformers takes these for a field that is left out, and vLLM has no default.
DEFAULTS = {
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
    vision, merge = {**DEFAULTS, **section(config, "vision_config", {})}, merging(config)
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
    vision = {**DEFAULTS, "image_size": 2016, "rope_theta": 10000.0, **sizes, **section(config, "vision_config", {})}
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
    needed_fields=tuple(f"vision_config.{key}" for key in DEFAULTS if key != "hidden_act"),
    complete_config=_complete_config,
    text_scope="language_model.",
    text_only_class="MiniMaxM3SparseForCausalLM",
)
