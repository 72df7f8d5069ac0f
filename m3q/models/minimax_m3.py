"""MiniMax M3 and M3.1-Flash: dense first layers, a shared expert, an attention indexer and a vision tower."""

from collections.abc import Mapping
from typing import Any

from m3q.errors import InputError
from m3q.formats.spec import Shape
from m3q.models.activation import Activation
from m3q.models.architecture import Architecture, attention_shapes, mlp_shapes, number_field, size_field
from m3q.models.family import Family
from m3q.models.minimax_m2 import MINIMAX_LAYER_NAMES, router_shapes, with_partial_rope
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role


def _section(config: Mapping[str, Any], key: str, default: Mapping[str, Any]) -> Mapping[str, Any]:
    section = config.get(key) or default
    if not isinstance(section, Mapping):
        raise InputError(f"config.json needs an object for {key}. Restore the model's own config.")
    return section


def _flagged_layers(layers: int, flags: Any, labels: Any, off_label: str, key: str) -> tuple[int, ...] | None:
    """The layers that a list of flags selects, or the labels that transformers re-saves it as."""
    if isinstance(labels, list):
        flags = [label != off_label for label in labels]
    if flags is None:
        return None
    if not isinstance(flags, list) or len(flags) != layers:
        raise InputError(f"config.json needs {layers} entries in {key}, one a layer. Restore the model's own.")
    return tuple(layer for layer, flag in enumerate(flags) if flag)


def _indexer_shapes(text: Mapping[str, Any], layers: int, hidden: int) -> dict[Role, Shape]:
    sparse = _section(text, "sparse_attention_config", {})
    size = size_field(sparse, "sparse_index_dim", size_field(text, "index_head_dim", 128))
    heads = size_field(sparse, "sparse_num_index_heads", size_field(text, "index_n_heads", 4))
    key = "sparse_attention_freq"
    indexed = _flagged_layers(layers, sparse.get(key), text.get("layer_types"), "full_attention", key)
    shapes = {"q": (heads * size, hidden), "k": (size, hidden), "q_norm": (size,), "k_norm": (size,)}
    return {Role(Kind.INDEXER, part, layer): shape for layer in indexed or () for part, shape in shapes.items()}


def _architecture(config: Mapping[str, Any]) -> Architecture:
    text = _section(config, "text_config", config)
    hidden, layers = size_field(text, "hidden_size"), size_field(text, "num_hidden_layers")
    experts, head_size = size_field(text, "num_local_experts"), size_field(text, "head_dim")
    query_size = size_field(text, "num_attention_heads") * head_size
    key_size = size_field(text, "num_key_value_heads") * head_size
    key = "moe_layer_freq"
    flagged = _flagged_layers(layers, text.get(key), text.get("mlp_layer_types"), "dense", key)
    moe_layers = tuple(range(layers)) if flagged is None else flagged

    shapes = _indexer_shapes(text, layers, hidden)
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
        experts=experts,
        expert_width=size_field(text, "intermediate_size"),
        activation=Activation(
            alpha=number_field(text, "swiglu_alpha", 1.702),
            beta=1.0,
            limit=number_field(text, "swiglu_limit", 7.0),
        ),
        layer_shapes=shapes,
        tied_head=bool(text.get("tie_word_embeddings")),
        routed_gain=number_field(text, "routed_scaling_factor", 2.0),
    )


def _skeleton(config: Mapping[str, Any], length: int) -> Any:
    from transformers.models.minimax_m3_vl import MiniMaxM3VLTextConfig, MiniMaxM3VLTextModel

    text = MiniMaxM3VLTextConfig(**with_partial_rope(_section(config, "text_config", config)))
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
        **{(Kind.DENSE_MLP, part): (f"mlp.{part}_proj",) for part in (GATE, UP, GATE_UP, DOWN)},
        **{
            (Kind.SHARED_EXPERT, part): (
                f"block_sparse_moe.shared_experts.{part}_proj",
                f"mlp.shared_experts.{part}_proj",
            )
            for part in (GATE, UP, GATE_UP, DOWN)
        },
    },
    moe_block="mlp",
    router="gate",
    text_prefixes=("language_model.model.", "model.language_model.", "model."),
    head_names=("language_model.lm_head", "lm_head"),
    vision_prefixes=(
        "vision_tower.",
        "multi_modal_projector.",
        "patch_merge_mlp.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    ),
)
