"""The config.json that a GGUF file's metadata stands for, for each architecture as llama.cpp names it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from m3q.checkpoint.gguf.header import Tensor
from m3q.errors import InputError
from m3q.formats.table import GGUF

_SIGMOID = 2  # of expert_gating_func
_CONVERT_AGAIN = "Download it again, or convert the model with a current llama.cpp."


@dataclass(frozen=True)
class Metadata:
    """The keys under the architecture's name."""

    path: Path
    values: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", default)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or value < least:
            raise self._unusable(key, "a whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that gives the stored F32, which is what the config had."""
        if type(value := self.get(key, default)) not in (int, float) or not 0 < value < 1e30:
            raise self._unusable(key, "a positive number")
        return float(str(np.float32(value)))

    def require(self, key: str, value: Any) -> None:
        """Refuse a setting with which llama.cpp would run another model than m3q does."""
        if self.get(key, value) != value:
            raise InputError(
                f"{self.path} has {self.architecture}.{key} {self.get(key)!r:.40}, and m3q runs GGUF files of this "
                f"architecture with {value!r} only."
            )

    @property
    def layers(self) -> int:
        if (count := self.size("block_count")) > len(self.tensors):
            raise self._unusable("block_count", "no more layers than it has tensors")
        return count

    @property
    def head_size(self) -> int:
        return self.size("attention.key_length", self.size("embedding_length") // self.size("attention.head_count"))

    @property
    def rotary_size(self) -> int:
        return self.size("rope.dimension_count", self.head_size)

    def _unusable(self, key: str, need: str) -> InputError:
        found = "none" if self.get(key) is None else f"{self.get(key)!r:.40}"
        return InputError(f"{self.path} needs {need} for {self.architecture}.{key}, and has {found}. {_CONVERT_AGAIN}")


def config_of(metadata: Metadata) -> dict[str, Any]:
    if (kind := metadata.values.get("general.type", "model")) != "model":
        raise InputError(f"{metadata.path} is a GGUF file of the type {kind!r:.40}. Give the model's own.")
    if metadata.architecture not in _OWN_FIELDS:
        raise InputError(
            f"{metadata.path} is a GGUF file of the architecture {metadata.architecture!r:.40}, which m3q cannot run. "
            f"These work: {', '.join(_OWN_FIELDS)}."
        )
    if not (embedding := metadata.tensors.get("token_embd.weight")):
        raise InputError(f"{metadata.path} lacks token_embd.weight. {_CONVERT_AGAIN}")
    metadata.require("rope.scaling.type", "none")
    return {
        "quantization_config": {"quant_method": GGUF},
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": False,
        **dict.fromkeys(("bos_token_id", "eos_token_id")),  # the tokenizer has them, and the defaults may not fit
        "num_hidden_layers": metadata.layers,
        "max_position_embeddings": metadata.size("context_length"),
        "hidden_size": metadata.size("embedding_length"),
        "intermediate_size": metadata.size("feed_forward_length"),
        "num_attention_heads": metadata.size("attention.head_count"),
        "num_key_value_heads": metadata.size("attention.head_count_kv", metadata.size("attention.head_count")),
        "head_dim": metadata.head_size,
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.number("rope.freq_base", 10000.0),
        "num_experts_per_tok": metadata.size("expert_used_count"),
    } | _OWN_FIELDS[metadata.architecture](metadata)


def _granite(metadata: Metadata) -> dict[str, Any]:
    metadata.require("rope.dimension_count", metadata.head_size)
    return {
        "model_type": "granitemoe",
        "num_local_experts": metadata.size("expert_count"),
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
        "attention_multiplier": metadata.number("attention.scale", metadata.head_size**-0.5),
        "embedding_multiplier": metadata.number("embedding_scale", 1.0),
        "residual_multiplier": metadata.number("residual_scale", 1.0),
        "logits_scaling": metadata.number("logit_scale"),
    }


def _minimax_m2(metadata: Metadata) -> dict[str, Any]:
    metadata.require("expert_gating_func", _SIGMOID)
    return {
        "model_type": "minimax_m2",
        "num_local_experts": metadata.size("expert_count"),
        "rotary_dim": metadata.rotary_size,
    }


def _minimax_m3(metadata: Metadata) -> dict[str, Any]:
    """llama.cpp builds in the activation's constants, which are the family's defaults."""
    metadata.require("expert_weights_norm", True)
    width, dense = metadata.size("expert_feed_forward_length"), metadata.size("leading_dense_block_count", 0, least=0)
    has_experts = [int(layer >= dense) for layer in range(metadata.layers)]
    return _minimax_m2(metadata) | {
        "model_type": "minimax_m3_vl_text",
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "intermediate_size": width,
        "dense_intermediate_size": metadata.size("feed_forward_length"),
        "shared_intermediate_size": width * metadata.size("expert_shared_count"),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        "moe_layer_freq": has_experts,
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_attention_freq": metadata.get("attention.indexer.types", has_experts),
            "sparse_num_index_heads": metadata.size("attention.indexer.head_count"),
            "sparse_index_dim": metadata.size("attention.indexer.key_length"),
            "sparse_topk_blocks": metadata.size("attention.indexer.top_k"),
            "sparse_block_size": metadata.size("attention.indexer.block_size"),
            "sparse_local_block": metadata.size("attention.indexer.local_blocks", least=0),
        },
    }


def _qwen3(metadata: Metadata) -> dict[str, Any]:
    metadata.require("rope.dimension_count", metadata.head_size)
    return {
        "model_type": "qwen3_moe",
        "num_experts": metadata.size("expert_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _glm4(metadata: Metadata) -> dict[str, Any]:
    metadata.require("expert_gating_func", _SIGMOID)
    drafts = metadata.size("nextn_predict_layers", 0, least=0)
    return {
        "model_type": "glm4_moe",
        "num_hidden_layers": metadata.layers - drafts,
        "num_nextn_predict_layers": drafts,
        "n_routed_experts": metadata.size("expert_count"),
        "n_shared_experts": metadata.size("expert_shared_count"),
        "n_group": metadata.size("expert_group_count", 1),
        "topk_group": metadata.size("expert_group_used_count", 1),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "first_k_dense_replace": metadata.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        "norm_topk_prob": bool(metadata.get("expert_weights_norm")),
        "partial_rotary_factor": metadata.rotary_size / metadata.head_size,
        "attention_bias": any(f"blk.0.attn_{part}.bias" in metadata.tensors for part in ("q", "qkv")),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in metadata.tensors,
    }


_OWN_FIELDS: dict[str, Callable[[Metadata], dict[str, Any]]] = {
    "minimax-m2": _minimax_m2,
    "minimax-m3": _minimax_m3,
    "qwen3moe": _qwen3,
    "glm4moe": _glm4,
    "granitemoe": _granite,
}
