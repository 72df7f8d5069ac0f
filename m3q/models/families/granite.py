"""IBM's granite MoE: small enough to measure accuracy on a CPU."""

from m3q.models.architecture import ConfigSchema
from m3q.models.families.base import COMMON_LAYER_NAMES, Family, Serving, parser_options
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind

GRANITE = Family(
    title="granite MoE",
    model_types=("granitemoe",),
    schema=ConfigSchema(
        aliases={"routed_gain": ("residual_multiplier",), "logit_divisor": ("logits_scaling",)},
        defaults={
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "attention_multiplier": 1.0,
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
            "logits_scaling": 1.0,
        },
        required={"hidden_act": "silu"},
    ),
    text_model="GraniteMoeModel",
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
