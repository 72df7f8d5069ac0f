"""The tokenizer files that a GGUF file's metadata stands for. They split text as llama.cpp does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from m3q.checkpoint.gguf.header import FETCH_AGAIN
from m3q.errors import InputError

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # of token_type
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
# By llama.cpp's name for it, the patterns that split a text, one after the other.
_SPLITS = {
    "gpt-2": [_GPT2],
    "refact": [r"\p{N}", _GPT2],
    "qwen2": [rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"],
    "glm4": [rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"],
    "minimax-m2": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
        rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
    ],
}


def tokenizer_files(path: Path, metadata: Mapping[str, Any]) -> dict[str, bytes]:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if fields.get("model") != "gpt2" or str(fields.get("pre")) not in _SPLITS:
        raise InputError(
            f"{path} has the tokenizer {fields.get('model')!r:.40} with the splitting rule {fields.get('pre')!r:.40}, "
            f"which m3q does not read. It reads 'gpt2' with {', '.join(_SPLITS)}."
        )
    try:
        special = {f"{kind}_token": fields["tokens"][fields[key]] for kind, key in _id_keys(fields, "bos", "eos")}
        ends = [fields[key] for _, key in _id_keys(fields, "eos", "eot", "eom")]
        contents = {
            "tokenizer_config.json": special | {"chat_template": metadata.get("tokenizer.chat_template")},
            "generation_config.json": {"eos_token_id": ends},
        }
        encoded = {name: json.dumps(content).encode() for name, content in contents.items()}
        return encoded | {"tokenizer.json": _tokenizer(fields).to_str().encode()}
    except Exception as error:  # any field may be of any type, and the tokenizers library raises bare Exception
        raise InputError(f"The tokenizer in {path} is damaged ({error!r:.100}). {FETCH_AGAIN}") from error


def _id_keys(fields: Mapping[str, Any], *kinds: str) -> list[tuple[str, str]]:
    return [(kind, key) for kind in kinds if (key := f"{kind}_token_id") in fields]


def _tokenizer(fields: Mapping[str, Any]) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = list(zip(fields["tokens"], fields["token_type"], strict=True))
    vocabulary = {token: number for number, (token, kind) in enumerate(tokens) if kind != _UNUSED}
    merges = [tuple(merge.split(" ")) for merge in fields.get("merges", ())]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=fields["pre"] == "glm4"))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[fields["pre"]]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    added = ((token, kind) for token, kind in tokens if kind in (_CONTROL, _USER_DEFINED))
    tokenizer.add_tokens([AddedToken(token, special=kind == _CONTROL, normalized=False) for token, kind in added])
    if fields.get("add_bos_token"):
        first = {"id": "first", "ids": [fields["bos_token_id"]], "tokens": [tokens[fields["bos_token_id"]][0]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
    return tokenizer
