"""A checkpoint's tokenizer, or its adapter's, with none of the checkpoint's own code run."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from m3q.checkpoint.reader import is_own, read_config
from m3q.checkpoint.source import GgufSource, Source
from m3q.configs.stored import parse_json, require_fetched, require_small
from m3q.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER, _CONFIG, _SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_PROCESSOR_TEMPLATE, _GENERATION = "chat_template.json", "generation_config.json"
_VOCABULARIES = (_TOKENIZER, "vocab.json", "tokenizer.model")
_VOCABULARY_FILES = (*_VOCABULARIES, "merges.txt", "added_tokens.json")
_FILES = (*_VOCABULARY_FILES, _CONFIG, _SPECIAL_TOKENS, TEMPLATE_FILE, _PROCESSOR_TEMPLATE, _GENERATION)
# These read tokenizer.json as it is. Any other class keeps its vocabulary, and brings its own rule to split text.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_ADVICE = "Copy the model's tokenizer files there, or give --calib rows of input_ids."

Files = dict[str, bytes]
Overrides = dict[str, bytes | None]


def load_tokenizer(source: Source, advice: str = _ADVICE) -> Any:
    """The adapter's tokenizer and template where it has them, and the base model's for the rest."""
    base = _own(source)
    files = _merged(base, source.adapter)
    tokenizer = _loaded(files, source, advice)
    if files != base:
        _require_fit(tokenizer, source)
    return tokenizer


def adapter_overrides(source: Source) -> Overrides:
    """The side files that the adapter replaces, by name, with their content. None drops the base model's file."""
    base = _own(source)
    return _changes(base, _adapted(base, source))


def generation_settings(source: Source) -> dict[str, Any]:
    """Its generation_config.json, with any adapter's changes."""
    content = adapter_overrides(source).get(_GENERATION) or _own(source).get(_GENERATION)
    return parse_json(content, f"{_GENERATION} of {source.name}") if content else {}


def tokenizer_overrides(source: Source) -> Overrides:
    """Return the files that make vLLM and transformers tokenize as `load_tokenizer` does, with any adapter's."""
    base = _own(source)
    return _changes(base, _with_plain_class(_adapted(base, source)))


def _own(source: Source) -> Files:
    return source.tokenizer_files() if isinstance(source, GgufSource) else _read(source.folder)


def _read(folder: Path) -> Files:
    files = {}
    for name in _FILES:
        if (path := folder / name).is_file():
            if not is_own(path, folder):
                raise InputError(f"{path} links outside its folder. Replace the link with a copy of the file.")
            files[name] = require_small(path).read_bytes()
            require_fetched(files[name], path)
    return files


def _changes(before: Files, after: Files) -> Overrides:
    return {name: after.get(name) for name in _FILES if before.get(name) != after.get(name)}


def _json(files: Files, name: str) -> dict[str, Any]:
    return parse_json(files[name], name) if name in files else {}


def _with_json(files: Files, name: str, content: dict[str, Any]) -> Files:
    return files if content == _json(files, name) else files | {name: json.dumps(content, indent=2).encode() + b"\n"}


def _without(files: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: content for name, content in files.items() if name not in names}


def _template(files: Files) -> Any:
    """A template, a list of named ones, or None."""
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].decode(errors="replace")
    return _json(files, _CONFIG).get("chat_template") or _json(files, _PROCESSOR_TEMPLATE).get("chat_template")


def _settings(files: Files) -> dict[str, Any]:
    """Read the settings as transformers does: special_tokens_map.json counts only beside an older config."""
    config = _json(files, _CONFIG)
    special = _json(files, _SPECIAL_TOKENS)
    return special | config if "added_tokens_decoder" in config else config | special


def _merged(base: Files, adapter: Path | None) -> Files:
    own = _read(adapter) if adapter else {}
    if not _without(own, _GENERATION):
        return base
    files, settings = dict(base), _settings(base)
    if _TOKENIZER in own:
        files, settings = _without(files, *_VOCABULARY_FILES), _without(settings, "added_tokens_decoder")
    files |= {name: own[name] for name in _VOCABULARY_FILES if name in own}
    settings |= _without(_settings(own), "chat_template")
    if (template := _template(own)) and template != _template(base):
        # Loaders differ in which of the three places they prefer, so only one may be left.
        files, settings = _without(files, TEMPLATE_FILE, _PROCESSOR_TEMPLATE), _without(settings, "chat_template")
        if isinstance(template, str):
            files[TEMPLATE_FILE] = template.encode()
        else:
            settings["chat_template"] = template
    return files if settings == _settings(base) else _with_json(_without(files, _SPECIAL_TOKENS), _CONFIG, settings)


def _adapted(base: Files, source: Source) -> Files:
    """The merged files, with the adapter's EOS among those that end generation."""
    if not source.adapter:
        return base
    files = _merged(base, source.adapter)
    generation = _json(base, _GENERATION) or {"eos_token_id": _model_setting(source, "eos_token_id")}
    own = _json(_read(source.adapter), _GENERATION)
    ends = []
    if _without(files, TEMPLATE_FILE, _PROCESSOR_TEMPLATE) != _without(base, TEMPLATE_FILE, _PROCESSOR_TEMPLATE):
        tokenizer = _loaded(files, source, "Save the adapter's tokenizer again.")
        _require_fit(tokenizer, source)
        ends = _as_list(tokenizer.eos_token_id)
    generation |= own
    listed = _as_list(generation.get("eos_token_id"))
    if added := [end for end in ends if end not in listed]:
        generation["eos_token_id"] = added + listed
    return _with_json(files, _GENERATION, generation) if added or own else files


def _as_list(ids: Any) -> list[int]:
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]


def _model_setting(source: Source, name: str) -> Any:
    config = read_config(source.folder)
    return (config.get("text_config") or {}).get(name, config.get(name))


def _require_fit(tokenizer: Any, source: Source) -> None:
    highest, rows = max(tokenizer.get_vocab().values()), _model_setting(source, "vocab_size")
    if isinstance(rows, int) and highest >= rows:
        raise InputError(
            f"The tokenizer in {source.adapter} has ids up to {highest:,}, and the model only {rows:,} rows. "
            "Merge the adapter into the resized model with PEFT, and quantize that."
        )


def _with_plain_class(files: Files) -> Files:
    config = _json(files, _CONFIG)
    if _TOKENIZER not in files or config.get("tokenizer_class") in (None, *_PLAIN_CLASSES):
        return files
    # The EOS that GPT2Tokenizer and its kin assume when the config names none.
    if "eos_token" not in _settings(files) and b'"<|endoftext|>"' in files[_TOKENIZER]:
        config["eos_token"] = "<|endoftext|>"
    return _with_json(files, _CONFIG, config | {"tokenizer_class": _PLAIN_CLASSES[0]})


def _loaded(files: Files, source: Source, advice: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # Without these files transformers builds an empty tokenizer and raises nothing.
    if not any(name in files for name in _VOCABULARIES):
        raise InputError(f"{source.folder} has no tokenizer.json. {advice}")
    with TemporaryDirectory(prefix="m3q-tokenizer-") as folder:
        for name, content in _with_plain_class(files).items():
            Path(folder, name).write_bytes(content)
        try:
            if _TOKENIZER in files:
                tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            else:
                Path(folder, "config.json").symlink_to((source.folder / "config.json").absolute())
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exception
            places = " with ".join(str(place) for place in (source.folder, source.adapter) if place)
            raise InputError(f"The tokenizer in {places} does not load ({error}). {advice}") from error
    tokenizer.name_or_path = str(source.folder)
    tokenizer.chat_template = tokenizer.chat_template or _template(files)  # only processors read chat_template.json
    return tokenizer
