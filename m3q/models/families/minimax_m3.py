"""MiniMax M3 and M3.1-Flash: dense first layers, a shared expert, an attention indexer and a vision tower."""

from m3q.models.activation import Activation
from m3q.models.architecture import Config, ConfigSchema, number_field, section, size_field
from m3q.models.families.minimax_m2 import MINIMAX_LAYER_NAMES, in_either_block, with_partial_rope
from m3q.models.families.minimax_m3_config import DEFAULTS, M3_SERVING, indexer_sizes, layer_flags
from m3q.models.families.minimax_m3_vision import M3_VISION
from m3q.models.family import Family
from m3q.models.indexer import Indexer
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind

_MLP_PARTS = (GATE, UP, GATE_UP, DOWN)


def _activation(text: Config) -> Activation:
    alpha, limit = (number_field(text, key, DEFAULTS[key]) for key in ("swiglu_alpha", "swiglu_limit"))
    return Activation(alpha=alpha, beta=1.0, limit=limit)


def _indexer(text: Config) -> Indexer | None:
    sizes, sparse = indexer_sizes(text), section(text, "sparse_attention_config", {})
    if not (layers := tuple(layer for layer, flag in enumerate(layer_flags(text)[1]) if flag)):
        return None
    return Indexer(
        layers=layers,
        heads=sizes["sparse_num_index_heads"],
        head_size=sizes["sparse_index_dim"],
        block_size=sizes["sparse_block_size"],
        kept_blocks=sizes["sparse_topk_blocks"],
        local_blocks=sparse.get("sparse_local_block", text.get("index_local_blocks", 1)),
        norm_epsilon=number_field(text, "rms_norm_eps", DEFAULTS["rms_norm_eps"]),
    )


def _transformers_config(text: Config, length: int) -> Config:
    config, indexer = with_partial_rope(text), _indexer(text)
    if indexer and length <= indexer.reach:
        # The indexer would keep every block, so causal attention is exact, and it needs no dense mask.
        config["layer_types"] = ["full_attention"] * size_field(text, "num_hidden_layers")
    return config


MINIMAX_M3 = Family(
    title="MiniMax M3 and M3.1-Flash",
    model_types=("minimax_m3_vl", "minimax_m3_vl_text"),
    schema=ConfigSchema(
        aliases={
            "experts": ("num_local_experts", "num_experts"),
            "rotary_size": ("rotary_dim",),
            "dense_width": ("dense_intermediate_size",),
            "shared_width": ("shared_intermediate_size",),
            "routed_gain": ("routed_scaling_factor",),
        },
        defaults={
            **DEFAULTS,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts_per_tok": 4,
            "max_position_embeddings": 524288,
            "attention_output_gate": False,
        },
        qk_norm="head",
        has_router_bias=True,
        moe_layers=lambda text, layers: (layer for layer, flag in enumerate(layer_flags(text)[0]) if flag),
        activation=_activation,
        indexer=_indexer,
    ),
    text_model="MiniMaxM3VLTextModel",
    transformers_config=_transformers_config,
    layer_names={
        **MINIMAX_LAYER_NAMES,
        **{
            (Kind.INDEXER, part): (f"self_attn.index_{name}", f"self_attn.indexer.{name}")
            for part, name in {"q": "q_proj", "k": "k_proj", "q_norm": "q_norm", "k_norm": "k_norm"}.items()
        },
        **{(Kind.DENSE_MLP, part): in_either_block(f"{part}_proj")[::-1] for part in _MLP_PARTS},
        **{(Kind.SHARED_EXPERT, part): in_either_block(f"shared_experts.{part}_proj") for part in _MLP_PARTS},
    },
    text_prefixes=("language_model.model.", "model.language_model.", "model."),
    head_names=("language_model.lm_head", "lm_head"),
    serving=M3_SERVING,
    vision=M3_VISION,
    has_f32_routers=True,
    thinking_tags=("<mm:think>", "</mm:think>"),
)
