"""Compare a checkpoint's config with its source's. Another RoPE or routing rule changes no shape, and every answer.

Both are first brought to one spelling, with the loaders' defaults filled in, so that only their meaning is compared.
"""

import re
from collections.abc import Iterator
from typing import Any

from m3q.convert.verify.findings import Findings
from m3q.errors import with_count
from m3q.models.architecture import Config, section
from m3q.models.families.base import Family

# Keys that play no part in inference: stamps, storage, training, and the defaults that transformers 4 wrote out.
_INERT = re.compile(
    r"""_.* | .*version | .*dtype | (.*_)?name(_or_path)? | architectures | auto_map | model_type | quantization_config
    | compression_config | .*_implementation | transformers_weights | use_cache | return_dict.*
    | output_(attentions|hidden_states|router_logits|scores) | .*dropout | .*aux_loss.*
    | initializer_.* | router_jitter_noise | pretraining_tp | gradient_checkpointing | max_window_layers
    | id2label | label2id | problem_type | chunk_size_feed_forward | is_decoder | is_encoder_decoder
    | tie_encoder_decoder | torchscript | use_bfloat16 | tf_legacy_loss | tokenizer_class | (max|min)_length
    | do_sample | temperature | top_[kp] | typical_p | num_beam.* | num_return_sequences | .*_penalty
    | early_stopping | .*no_repeat_ngram_size | remove_invalid_values""",
    re.VERBOSE,
)
# People change these on purpose, and a forward pass gives the same logits. So does a model without its draft layers.
_CHANGED_ON_PURPOSE = re.compile(r"max_position_embeddings|max_model_len|.*_token_id|.*(mtp|nextn).*")
# What vLLM or transformers applies to a model of any family whose config has it, and what its absence means.
_COMMON_DEFAULTS = {
    "tie_word_embeddings": False,
    "attention_bias": False,
    "is_causal": True,
    "sliding_window": None,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "layer_types": None,
    "logit_scale": 1.0,
}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def compare_configs(
    family: Family, config: Config, source: Config, has_tower: bool, findings: Findings, *, is_pruned: bool = False
) -> None:
    found, wanted = (_settings(family, each, has_tower) for each in (config, source))
    unknown = []
    for path in sorted(found.keys() | wanted.keys()):
        ours, theirs = found.get(path), wanted.get(path)
        if ours == theirs or (is_pruned and path == family.schema.key("experts")):
            continue
        key = path.rpartition(".")[2]
        difference = f"config.json has {path} {ours!r:.80}, and the source's has {theirs!r:.80}. Restore it."
        if _CHANGED_ON_PURPOSE.fullmatch(key):
            findings.warnings += [difference] if None not in (ours, theirs) else []
        elif (path in found and path in wanted) or "rope_parameters." in path:
            findings.problems.append(difference)
        elif ours or theirs:
            unknown.append(path)
    if unknown:
        findings.warnings.append(
            f"{with_count(unknown)} is in only one of config.json and the source's. m3q knows no loader that reads it."
        )


def _settings(family: Family, config: Config, has_tower: bool) -> dict[str, Any]:
    """Flatten a config to the values that may matter, by dotted path. The text model's have no prefix."""
    official = family.serving.official_config(config)
    text = _with_one_rope(_COMMON_DEFAULTS | family.schema.complete(official))
    text["tie_word_embeddings"] = bool(text["tie_word_embeddings"] or official.get("tie_word_embeddings"))
    if text.get("use_sliding_window") is False or not text["sliding_window"]:
        text["sliding_window"] = None
    if isinstance(text["layer_types"], list) and all(kind == "full_attention" for kind in text["layer_types"]):
        text["layer_types"] = None
    settings = dict(_flattened({key: value for key, value in text.items() if key not in _COMMON_DEFAULTS}))
    settings |= {key: text[key] for key in _COMMON_DEFAULTS}
    if family.vision and has_tower:
        outside = family.vision.complete_config(official)
        outside["vision_config"] = _with_one_rope(outside["vision_config"])
        settings = dict(_flattened(outside)) | settings
    return settings


def _with_one_rope(part: Config) -> dict[str, Any]:
    """Move all of RoPE under `rope_parameters`, merged in transformers' order."""
    rest = dict(part)
    given = section(rest, "rope_scaling", section(rest, "rope_parameters", {}))
    rope = {"rope_theta": rest.pop("rope_theta", None), "partial_rotary_factor": rest.pop("partial_rotary_factor", 1.0)}
    rope |= {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind in ("default", "axial"):  # the vision tower's plain RoPE goes by both names
        rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")} | {"rope_type": "default"}
    else:  # a scaled RoPE is relative to a length
        rope.setdefault("original_max_position_embeddings", rest.get("max_position_embeddings"))
    rest.pop("rope_scaling", None)
    return rest | {"rope_parameters": (_YARN_DEFAULTS if kind == "yarn" else {}) | rope}


def _flattened(part: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in part.items():
        if _INERT.fullmatch(key) or value is None:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key.endswith("_token_id") and isinstance(value, list) and len(value) == 1:
            yield prefix + key, value[0]
        else:
            yield prefix + key, value
