"""IBM's granite MoE: small enough to measure accuracy on a CPU."""

from collections.abc import Mapping
from typing import Any

from m3q.formats.spec import Shape
from m3q.models.activation import Activation
from m3q.models.architecture import Architecture, attention_shapes, number_field, require_silu, size_field
from m3q.models.family import COMMON_LAYER_NAMES, Family
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role
from m3q.models.serving import Serving, parser_options


def _architecture(config: Mapping[str, Any]) -> Architecture:
    require_silu(config)
    hidden, layers = size_field(config, "hidden_size"), size_field(config, "num_hidden_layers")
    experts, heads = size_field(config, "num_local_experts"), size_field(config, "num_attention_heads")
    head_size = size_field(config, "head_dim", hidden // heads)
    key_size = size_field(config, "num_key_value_heads", heads) * head_size
    shapes: dict[Role, Shape] = {}
    for layer in range(layers):
        shapes |= attention_shapes(layer, hidden, heads * head_size, key_size)
        shapes[Role(Kind.ROUTER, "weight", layer)] = (experts, hidden)
    return Architecture(
        hidden_size=hidden,
        vocab_size=size_field(config, "vocab_size"),
        layers=layers,
        moe_layers=tuple(range(layers)),
        heads=heads,
        kv_heads=key_size // head_size,
        experts=experts,
        expert_width=size_field(config, "intermediate_size"),
        activation=Activation(),
        layer_shapes=shapes,
        tied_head=bool(config.get("tie_word_embeddings")),
        longest_context=size_field(config, "max_position_embeddings", 2048),
        routed_gain=number_field(config, "residual_multiplier", 1.0),
        logit_divisor=number_field(config, "logits_scaling", 1.0),
    )


def _skeleton(config: Mapping[str, Any], length: int) -> Any:
    from transformers import GraniteMoeConfig, GraniteMoeModel

    return GraniteMoeModel(GraniteMoeConfig(**config))


GRANITE = Family(
    title="granite MoE",
    model_types=("granitemoe",),
    architecture=_architecture,
    skeleton=_skeleton,
    layer_names={
        **COMMON_LAYER_NAMES,
        (Kind.ROUTER, "weight"): ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        # The source stacks its experts. Packed, each has its own name, which is the one vLLM reads.
        (Kind.EXPERT, GATE_UP): ("block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"),
        (Kind.EXPERT, GATE): ("block_sparse_moe.experts.{E}.gate_proj",),
        (Kind.EXPERT, UP): ("block_sparse_moe.experts.{E}.up_proj",),
        (Kind.EXPERT, DOWN): (
            "block_sparse_moe.experts.{E}.down_proj",
            "block_sparse_moe.output_linear",
            "block_sparse_moe.experts.down_proj",
        ),
    },
    moe_block="block_sparse_moe",
    router="router",
    serving=Serving("GraniteMoeForCausalLM", reads_every_spelling=True, options=parser_options("granite")),
    stacks_experts=True,
)
