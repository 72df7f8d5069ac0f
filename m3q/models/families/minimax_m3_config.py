"""M3's config in its official form. transformers re-saves it under other keys, and vLLM then takes defaults."""

from typing import Any

from m3q.errors import InputError
from m3q.models.architecture import LIMITS, Config, number_field, section, size_field
from m3q.models.families.minimax_m2 import ROUTING_FIELDS, rope_fields
from m3q.models.families.minimax_m3_vision import DEFAULTS as _VISION_DEFAULTS
from m3q.models.families.minimax_m3_vision import merging
from m3q.models.serving import Serving, parser_options

# transformers builds these into its code, whatever the config says.
_FIXED = {
    **ROUTING_FIELDS,
    "hidden_act": "swigluoai",
    "swiglu_beta": 1.0,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
}
DEFAULTS = {"rms_norm_eps": 1e-6, "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "routed_scaling_factor": 2.0}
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
        **{key: number_field(text, key, default) for key, default in DEFAULTS.items()},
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
    *DEFAULTS,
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
    reads_block_fp8=False,  # its loader renames the scales as MXFP8's, and then finds no place for them
    options=(("--block-size", "128"), *parser_options("minimax_m3", "minimax_m3")),
)
