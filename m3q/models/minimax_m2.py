"""MiniMax M2.x: every layer has experts, and q and k are normed over the whole projection."""

from collections.abc import Mapping
from typing import Any

from m3q.formats.spec import Shape
from m3q.models.activation import Activation
from m3q.models.architecture import Architecture, attention_shapes, number_field, require_silu, section, size_field
from m3q.models.family import COMMON_LAYER_NAMES, Family, Names
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role
from m3q.models.serving import Serving, parser_options

ROUTING_FIELDS = {"scoring_func": "sigmoid", "use_routing_bias": True}


def in_either_block(*names: str) -> tuple[str, ...]:
    """transformers calls the block `mlp`, and tools built on it restore the official name for only some weights."""
    return tuple(f"{block}.{name}" for name in names for block in ("block_sparse_moe", "mlp"))


# M3 keeps all of these.
MINIMAX_LAYER_NAMES: Names = {
    **COMMON_LAYER_NAMES,
    (Kind.NORM, "q"): ("self_attn.q_norm",),
    (Kind.NORM, "k"): ("self_attn.k_norm",),
    (Kind.ROUTER, "weight"): in_either_block("gate"),
    (Kind.ROUTER, "bias"): in_either_block("e_score_correction_bias", "gate.e_score_correction_bias"),
    (Kind.EXPERT, GATE): in_either_block("experts.{E}.w1", "experts.{E}.gate_proj"),
    (Kind.EXPERT, UP): in_either_block("experts.{E}.w3", "experts.{E}.up_proj"),
    (Kind.EXPERT, DOWN): in_either_block("experts.{E}.w2", "experts.{E}.down_proj", "experts.down_proj"),
    (Kind.EXPERT, GATE_UP): in_either_block("experts.gate_up_proj"),
}


def router_shapes(layer: int, experts: int, hidden: int) -> dict[Role, Shape]:
    return {
        Role(Kind.ROUTER, "weight", layer): (experts, hidden),
        Role(Kind.ROUTER, "bias", layer): (experts,),
    }


def with_partial_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Some transformers releases ignore `rotary_dim`, and would then rotate every channel."""
    if config.get("rotary_dim") is None:
        return dict(config)
    return {
        "partial_rotary_factor": size_field(config, "rotary_dim") / size_field(config, "head_dim"),
        **config,
    }


def rope_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Under their official keys, with the values that transformers would run."""
    given = {**with_partial_rope(config), **section(config, "rope_parameters", {})}
    share = number_field(given, "partial_rotary_factor", 1.0)
    return {
        "rope_theta": number_field(given, "rope_theta", 5e6),
        "partial_rotary_factor": share,
        "rotary_dim": int(size_field(config, "head_dim") * share),
    }


def _architecture(config: Mapping[str, Any]) -> Architecture:
    require_silu(config)
    hidden, layers = size_field(config, "hidden_size"), size_field(config, "num_hidden_layers")
    experts, head_size = size_field(config, "num_local_experts"), size_field(config, "head_dim")
    query_size = size_field(config, "num_attention_heads") * head_size
    key_size = size_field(config, "num_key_value_heads") * head_size
    shapes: dict[Role, Shape] = {}
    for layer in range(layers):
        shapes |= attention_shapes(layer, hidden, query_size, key_size) | router_shapes(layer, experts, hidden)
        shapes |= {Role(Kind.NORM, "q", layer): (query_size,), Role(Kind.NORM, "k", layer): (key_size,)}
    return Architecture(
        hidden_size=hidden,
        vocab_size=size_field(config, "vocab_size"),
        layers=layers,
        moe_layers=tuple(range(layers)),
        heads=query_size // head_size,
        kv_heads=key_size // head_size,
        experts=experts,
        expert_width=size_field(config, "intermediate_size"),
        activation=Activation(),
        layer_shapes=shapes,
        tied_head=bool(config.get("tie_word_embeddings")),
        longest_context=size_field(config, "max_position_embeddings", 131072),
    )


def _skeleton(config: Mapping[str, Any], length: int) -> Any:
    from transformers import MiniMaxM2Config, MiniMaxM2Model

    return MiniMaxM2Model(MiniMaxM2Config(**with_partial_rope(config)))


MINIMAX_M2 = Family(
    title="MiniMax M2.x",
    model_types=("minimax_m2",),
    architecture=_architecture,
    skeleton=_skeleton,
    layer_names=MINIMAX_LAYER_NAMES,
    moe_block="mlp",
    router="gate",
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
