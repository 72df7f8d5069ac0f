"""The tokenizer and the chat template. transformers takes seconds to import, so their own libraries check them."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateError
from tokenizers import Tokenizer

from m3q.checkpoint.source import Source
from m3q.configs.stored import read_json
from m3q.convert.checks.findings import Findings
from m3q.errors import InputError
from m3q.models.tokenizer import load_tokenizer

_RESTORE = "Copy it from the original model."
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own; it only marks text


def check_tokenizer(folder: Path, vocab_size: int, findings: Findings) -> None:
    with findings.catching():
        highest = max(_vocabulary(folder).values(), default=vocab_size)
        if highest >= vocab_size:
            raise InputError(f"tokenizer.json has ids up to {highest:,}, and the model {vocab_size:,} rows. {_RESTORE}")
    with findings.catching():
        _require_template(folder)
    with findings.catching():
        _optional_json(folder / "generation_config.json")


def _vocabulary(folder: Path) -> dict[str, int]:
    if not (folder / "tokenizer.json").is_file():
        return load_tokenizer(Source(str(folder), folder), advice=_RESTORE).get_vocab()
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception as error:  # the library raises bare Exception
        raise InputError(f"tokenizer.json does not load ({error}). {_RESTORE}") from error


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _require_template(folder: Path) -> None:
    found = {
        name: _optional_json(folder / name).get("chat_template")
        for name in ("tokenizer_config.json", "chat_template.json")
    }
    if (path := folder / "chat_template.jinja").is_file():
        found = {path.name: path.read_text(encoding="utf-8", errors="replace")}
    name, template = next(((name, template) for name, template in found.items() if template), (None, None))
    if isinstance(template, list):  # several, by name
        template = "".join(str(entry.get("template")) for entry in template if isinstance(entry, dict))
    if not isinstance(template, str) or not template.strip():
        raise InputError(f"There is no chat template (chat_template.jinja), so chat requests would fail. {_RESTORE}")
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
    except (TemplateError, RecursionError) as error:
        raise InputError(f"The chat template in {name} does not parse ({error}). {_RESTORE}") from error
