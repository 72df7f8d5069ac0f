"""GLM-4 MoE (GLM-4.5 to 4.7): dense first layers, a shared expert, routing by groups, and a draft layer at the end."""

from typing import Any

from m3q.models.architecture import Config, ConfigSchema, size_field
from m3q.models.families.base import TRANSFORMERS_LAYER_NAMES, Family, Serving, parser_options

_SCHEMA = ConfigSchema(
    # No `routed_gain`: transformers' router has applied routed_scaling_factor already.
    aliases={
        "experts": ("n_routed_experts", "num_local_experts"),
        "expert_width": ("moe_intermediate_size",),
        "dense_width": ("intermediate_size",),
        "shared_experts": ("n_shared_experts",),
        "expert_groups": ("n_group",),
        "kept_groups": ("topk_group",),
        "draft_layers": ("num_nextn_predict_layers", "num_mtp_layers"),
        "qkv_bias": ("attention_bias",),
        "qk_norm": ("use_qk_norm",),
    },
    defaults={
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 1,
    },
    required={"hidden_act": "silu", "tie_word_embeddings": False},  # vLLM would leave a tied head unloaded
    qk_norm="head",
    has_router_bias=True,
    moe_layers=lambda text, layers: range(size_field(text, "first_k_dense_replace", least=0), layers),
)


def _official_config(config: Config) -> dict[str, Any]:
    text, names = _SCHEMA.complete(config), ("experts", "draft_layers", "head_size")
    kept = {key: value for key, value in config.items() if key not in ("num_local_experts", "num_mtp_layers")}
    return kept | {key: text.get(key) for key in map(_SCHEMA.key, names)}


GLM4_MOE = Family(
    title="GLM-4 MoE",
    model_types=("glm4_moe",),
    schema=_SCHEMA,
    text_model="Glm4MoeModel",
    layer_names=TRANSFORMERS_LAYER_NAMES,
    serving=Serving(
        model_class="Glm4MoeForCausalLM",
        official_config=_official_config,
        needed_fields=("head_dim",),
        block_name="mlp",
        options=parser_options("glm45", "glm45"),
    ),
    thinking_tags=("<think>", "</think>"),
)
