"""A checkpoint's tokenizer, with none of the checkpoint's own code run."""

from pathlib import Path
from typing import Any

from m3q.checkpoint.source import Source
from m3q.configs.stored import read_json
from m3q.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"
_ADVICE = "Copy the model's tokenizer files there, or give --calib rows of input_ids."


def load_tokenizer(source: Source, advice: str = _ADVICE) -> Any:
    from transformers import AutoTokenizer

    folder = source.folder
    # Without these files transformers builds an empty tokenizer and raises nothing.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise InputError(f"{folder} has no tokenizer.json. {advice}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise InputError(f"The tokenizer in {folder} does not load ({error}). {advice}") from error


def adapter_overrides(source: Source) -> dict[str, bytes | None]:
    """The side files that the adapter replaces, by name, with their content. None drops the base model's file."""
    template = _chat_template_in(source.adapter) if source.adapter else None
    return {TEMPLATE_FILE: template.encode()} if template and template != _chat_template_in(source.folder) else {}


def _chat_template_in(folder: Path) -> str | None:
    """Without loading the tokenizer, of which an adapter's folder may have only a part."""
    if (path := folder / TEMPLATE_FILE).is_file():
        return path.read_text(encoding="utf-8", errors="replace")
    found = read_json(path).get("chat_template") if (path := folder / "tokenizer_config.json").is_file() else None
    return found if isinstance(found, str) else None
