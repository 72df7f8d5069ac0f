"""MiniMax M2.x: every layer has experts, and q and k are normed over the whole projection."""

from typing import Any

from m3q.models.architecture import Config, ConfigSchema, number_field, section, size_field
from m3q.models.families.base import COMMON_LAYER_NAMES, Family, Names, Serving, parser_options
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind

ROUTING_FIELDS = {"scoring_func": "sigmoid", "use_routing_bias": True}
_HEAD_SIZE = 128


def in_either_block(*names: str) -> tuple[str, ...]:
    """Spell names under both names of the block.

    transformers calls it `mlp`, and tools built on it restore the official name for only some weights.
    """
    return tuple(f"{block}.{name}" for name in names for block in ("block_sparse_moe", "mlp"))


# M3 keeps all of these.
MINIMAX_LAYER_NAMES: Names = {
    **COMMON_LAYER_NAMES,
    (Kind.ROUTER, "weight"): in_either_block("gate"),
    (Kind.ROUTER, "bias"): in_either_block("e_score_correction_bias", "gate.e_score_correction_bias"),
    (Kind.EXPERT, GATE): in_either_block("experts.{E}.w1", "experts.{E}.gate_proj"),
    (Kind.EXPERT, UP): in_either_block("experts.{E}.w3", "experts.{E}.up_proj"),
    (Kind.EXPERT, DOWN): in_either_block("experts.{E}.w2", "experts.{E}.down_proj", "experts.down_proj"),
    (Kind.EXPERT, GATE_UP): in_either_block("experts.gate_up_proj"),
}


def with_partial_rope(config: Config) -> dict[str, Any]:
    """State the rotated share outright: some transformers releases ignore `rotary_dim`, and rotate every channel."""
    if config.get("rotary_dim") is None:
        return dict(config)
    return {
        "partial_rotary_factor": size_field(config, "rotary_dim") / size_field(config, "head_dim", _HEAD_SIZE),
        **config,
    }


def rope_fields(config: Config) -> dict[str, Any]:
    """Return RoPE's settings under their official keys, with the values that transformers would run."""
    given = {**with_partial_rope(config), **section(config, "rope_parameters", {})}
    share = number_field(given, "partial_rotary_factor", 1.0)
    return {
        "rope_theta": number_field(given, "rope_theta", 5e6),
        "partial_rotary_factor": share,
        "rotary_dim": int(size_field(config, "head_dim", _HEAD_SIZE) * share),
    }


MINIMAX_M2 = Family(
    title="MiniMax M2.x",
    model_types=("minimax_m2",),
    schema=ConfigSchema(
        aliases={"experts": ("num_local_experts", "num_experts"), "rotary_size": ("rotary_dim",)},
        defaults={
            "num_key_value_heads": 8,
            "head_dim": _HEAD_SIZE,
            "num_experts_per_tok": 8,
            "max_position_embeddings": 196608,
            "rms_norm_eps": 1e-6,
            # The official config spells out what both transformers and vLLM build in.
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
            "shared_intermediate_size": 0,
        },
        required={"hidden_act": "silu"},
        qk_norm="projection",
        has_router_bias=True,
    ),
    text_model="MiniMaxM2Model",
    transformers_config=lambda text, length: with_partial_rope(text),
    layer_names=MINIMAX_LAYER_NAMES,
    serving=Serving(
        model_class="MiniMaxM2ForCausalLM",
        official_config=lambda config: {**config, **rope_fields(config), **ROUTING_FIELDS},
        needed_fields=(*ROUTING_FIELDS, "rotary_dim"),
        block_name="mlp",
        options=parser_options("minimax_m2", "minimax_m2"),
    ),
    has_f32_routers=True,
    thinking_tags=("<think>", "</think>"),
)
