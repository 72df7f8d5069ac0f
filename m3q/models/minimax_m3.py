"""MiniMax M3 and M3.1-Flash: dense first layers, a shared expert, an attention indexer and a vision tower."""

from collections.abc import Mapping
from typing import Any

from m3q.formats.spec import Shape
from m3q.models.activation import Activation
from m3q.models.architecture import Architecture, attention_shapes, mlp_shapes, number_field, section, size_field
from m3q.models.family import Family
from m3q.models.indexer import Indexer
from m3q.models.minimax_m2 import MINIMAX_LAYER_NAMES, in_either_block, router_shapes, with_partial_rope
from m3q.models.minimax_m3_config import M3_SERVING, indexer_sizes, layer_flags
from m3q.models.minimax_m3_vision import M3_VISION
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role

_MLP_PARTS = (GATE, UP, GATE_UP, DOWN)


def _indexer_shapes(text: Mapping[str, Any], flags: list[int], hidden: int) -> dict[Role, Shape]:
    sizes = indexer_sizes(text)
    size, heads = sizes["sparse_index_dim"], sizes["sparse_num_index_heads"]
    shapes = {"q": (heads * size, hidden), "k": (size, hidden), "q_norm": (size,), "k_norm": (size,)}
    layers = (layer for layer, flag in enumerate(flags) if flag)
    return {Role(Kind.INDEXER, part, layer): shape for layer in layers for part, shape in shapes.items()}


def _indexer(text: Mapping[str, Any]) -> Indexer:
    sizes, sparse = indexer_sizes(text), section(text, "sparse_attention_config", {})
    return Indexer(
        head_size=sizes["sparse_index_dim"],
        block_size=sizes["sparse_block_size"],
        kept_blocks=sizes["sparse_topk_blocks"],
        local_blocks=sparse.get("sparse_local_block", text.get("index_local_blocks", 1)),
        norm_epsilon=number_field(text, "rms_norm_eps", 1e-6),
    )


def _architecture(config: Mapping[str, Any]) -> Architecture:
    text = section(config, "text_config", config)
    hidden, layers = size_field(text, "hidden_size"), size_field(text, "num_hidden_layers")
    experts, head_size = size_field(text, "num_local_experts"), size_field(text, "head_dim")
    query_size = size_field(text, "num_attention_heads") * head_size
    key_size = size_field(text, "num_key_value_heads") * head_size
    has_experts, has_indexer = layer_flags(text)
    moe_layers = tuple(layer for layer, flag in enumerate(has_experts) if flag)

    shapes = _indexer_shapes(text, has_indexer, hidden)
    for layer in range(layers):
        shapes |= attention_shapes(layer, hidden, query_size, key_size)
        shapes |= {Role(Kind.NORM, part, layer): (head_size,) for part in "qk"}
        if layer in moe_layers:
            shapes |= router_shapes(layer, experts, hidden)
            shapes |= mlp_shapes(Kind.SHARED_EXPERT, layer, hidden, size_field(text, "shared_intermediate_size"))
        else:
            shapes |= mlp_shapes(Kind.DENSE_MLP, layer, hidden, size_field(text, "dense_intermediate_size"))
    return Architecture(
        hidden_size=hidden,
        vocab_size=size_field(text, "vocab_size"),
        layers=layers,
        moe_layers=moe_layers,
        heads=query_size // head_size,
        kv_heads=key_size // head_size,
        experts=experts,
        expert_width=size_field(text, "intermediate_size"),
        activation=Activation(
            alpha=number_field(text, "swiglu_alpha", 1.702),
            beta=1.0,
            limit=number_field(text, "swiglu_limit", 7.0),
        ),
        layer_shapes=shapes,
        tied_head=bool(text.get("tie_word_embeddings")),
        longest_context=size_field(text, "max_position_embeddings", 131072),
        indexer=_indexer(text) if any(has_indexer) else None,
        routed_gain=number_field(text, "routed_scaling_factor", 2.0),
    )


def _skeleton(config: Mapping[str, Any], length: int) -> Any:
    from transformers.models.minimax_m3_vl import MiniMaxM3VLTextConfig, MiniMaxM3VLTextModel

    text = MiniMaxM3VLTextConfig(**with_partial_rope(section(config, "text_config", config)))
    if length <= text.index_block_size * text.index_topk_blocks:
        # The indexer would keep every block, so causal attention is exact, and it needs no dense mask.
        text.layer_types = ["full_attention"] * text.num_hidden_layers
    return MiniMaxM3VLTextModel(text)


MINIMAX_M3 = Family(
    title="MiniMax M3 and M3.1-Flash",
    model_types=("minimax_m3_vl", "minimax_m3_vl_text"),
    architecture=_architecture,
    skeleton=_skeleton,
    layer_names={
        **MINIMAX_LAYER_NAMES,
        **{
            (Kind.INDEXER, part): (f"self_attn.index_{name}", f"self_attn.indexer.{name}")
            for part, name in {"q": "q_proj", "k": "k_proj", "q_norm": "q_norm", "k_norm": "k_norm"}.items()
        },
        **{(Kind.DENSE_MLP, part): in_either_block(f"{part}_proj")[::-1] for part in _MLP_PARTS},
        **{(Kind.SHARED_EXPERT, part): in_either_block(f"shared_experts.{part}_proj") for part in _MLP_PARTS},
    },
    moe_block="mlp",
    router="gate",
    text_prefixes=("language_model.model.", "model.language_model.", "model."),
    head_names=("language_model.lm_head", "lm_head"),
    serving=M3_SERVING,
    vision=M3_VISION,
    has_f32_routers=True,
    thinking_tags=("<mm:think>", "</mm:think>"),
)
