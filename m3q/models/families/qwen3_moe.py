"""Qwen3-MoE: softmax routing, no shared expert, and a norm on each head's queries and keys."""

from typing import Any

from m3q.errors import InputError
from m3q.models.architecture import RESTORE, Config, ConfigSchema, size_field
from m3q.models.families.base import TRANSFORMERS_LAYER_NAMES, Family, Serving, parser_options


def _moe_layers(text: Config, layers: int) -> list[int]:
    dense, step = text["mlp_only_layers"], size_field(text, "decoder_sparse_step")
    if not isinstance(dense, list):
        raise InputError(f"config.json needs a list for mlp_only_layers, and has {dense!r:.40}. {RESTORE}")
    return [layer for layer in range(step - 1, layers, step) if layer not in dense]


_SCHEMA = ConfigSchema(
    aliases={
        "experts": ("num_experts", "num_local_experts"),
        "expert_width": ("moe_intermediate_size",),
        "dense_width": ("intermediate_size",),
    },
    defaults={
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    # vLLM drops the bias that transformers then gives o_proj, and transformers has no shared expert.
    required={
        "hidden_act": "silu",
        "attention_bias": False,
        "use_sliding_window": False,
        "shared_expert_intermediate_size": 0,
    },
    qk_norm="head",
    moe_layers=_moe_layers,
)


def _official_config(config: Config) -> dict[str, Any]:
    """Restore the official key for the number of experts, and put all dense layers in one list."""
    text = _SCHEMA.complete(config)
    layers = _SCHEMA.size(text, "layers")
    dense = sorted(set(range(layers)).difference(_moe_layers(text, layers)))
    kept = {key: value for key, value in config.items() if key != "num_local_experts"}
    return kept | {"num_experts": _SCHEMA.size(text, "experts"), "mlp_only_layers": dense, "decoder_sparse_step": 1}


QWEN3_MOE = Family(
    title="Qwen3-MoE",
    model_types=("qwen3_moe",),
    schema=_SCHEMA,
    text_model="Qwen3MoeModel",
    layer_names=TRANSFORMERS_LAYER_NAMES,
    serving=Serving(
        model_class="Qwen3MoeForCausalLM",
        official_config=_official_config,
        block_name="mlp",
        asks_by_gate_and_up=False,
        asks_about_routers=True,
        # No reasoning parser: the releases that never think have the same config, and it would hide their answers.
        options=parser_options("hermes"),
    ),
    thinking_tags=("<think>", "</think>"),
)
