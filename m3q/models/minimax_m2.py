"""MiniMax M2.x: every layer has experts, and q and k are normed over the whole projection."""

from collections.abc import Mapping
from typing import Any

from m3q.formats.spec import Shape
from m3q.models.activation import Activation
from m3q.models.architecture import Architecture, attention_shapes, require_silu, size_field
from m3q.models.family import COMMON_LAYER_NAMES, Family, Names
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role

# M3 keeps all of these.
MINIMAX_LAYER_NAMES: Names = {
    **COMMON_LAYER_NAMES,
    (Kind.NORM, "q"): ("self_attn.q_norm",),
    (Kind.NORM, "k"): ("self_attn.k_norm",),
    (Kind.ROUTER, "weight"): ("block_sparse_moe.gate", "mlp.gate"),
    (Kind.ROUTER, "bias"): (
        "block_sparse_moe.e_score_correction_bias",
        "mlp.e_score_correction_bias",
        "mlp.gate.e_score_correction_bias",
    ),
    (Kind.EXPERT, GATE): ("block_sparse_moe.experts.{E}.w1", "mlp.experts.{E}.gate_proj"),
    (Kind.EXPERT, UP): ("block_sparse_moe.experts.{E}.w3", "mlp.experts.{E}.up_proj"),
    (Kind.EXPERT, DOWN): (
        "block_sparse_moe.experts.{E}.w2",
        "mlp.experts.{E}.down_proj",
        "mlp.experts.down_proj",
    ),
    (Kind.EXPERT, GATE_UP): ("mlp.experts.gate_up_proj",),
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
        experts=experts,
        expert_width=size_field(config, "intermediate_size"),
        activation=Activation(),
        layer_shapes=shapes,
        tied_head=bool(config.get("tie_word_embeddings")),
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
)
