"""The tokenizer and the chat template. transformers takes seconds to import, so their own libraries check them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from m3q.checkpoint.ownership import RESTORE_TOKENIZER
from m3q.checkpoint.source import Source
from m3q.configs.stored import read_json
from m3q.convert.verify.findings import Findings
from m3q.data import sandbox
from m3q.data.chat import PROBE
from m3q.errors import InputError
from m3q.models.tokenizer import load_tokenizer


def check_tokenizer(folder: Path, vocab_size: int, findings: Findings) -> None:
    with findings.catching():
        highest = max(_vocabulary(folder).values(), default=vocab_size)
        if highest >= vocab_size:
            raise InputError(
                f"tokenizer.json has ids up to {highest:,}, and the model {vocab_size:,} rows. {RESTORE_TOKENIZER}"
            )
    with findings.catching():
        _require_template(folder)
    with findings.catching():
        _optional_json(folder / "generation_config.json")


def _vocabulary(folder: Path) -> dict[str, int]:
    if not (folder / "tokenizer.json").is_file():
        return load_tokenizer(Source(str(folder), folder), advice=RESTORE_TOKENIZER).get_vocab()
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception as error:  # the library raises bare Exception
        raise InputError(f"tokenizer.json does not load ({error}). {RESTORE_TOKENIZER}") from error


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
    # A list holds several, by name.
    templates = (
        [each.get("template") for each in template if isinstance(each, dict)]
        if isinstance(template, list)
        else [template]
    )
    if not templates or not all(isinstance(each, str) and each.strip() for each in templates):
        raise InputError(
            f"There is no chat template (chat_template.jinja), so chat requests would fail. {RESTORE_TOKENIZER}"
        )
    try:
        for each in templates:
            _try_template(str(each))
    except sandbox.TemplateFault as fault:
        raise InputError(f"The chat template in {name} {fault}. {RESTORE_TOKENIZER}") from None


def _try_template(template: str) -> None:
    prompted = [{"role": "system", "content": "Be brief."}, *PROBE.messages[:1]]
    for messages, tools in ((PROBE.messages[:1], None), (prompted, None), (PROBE.messages, PROBE.tools)):
        variables = {"messages": messages, "tools": tools, "bos_token": "<s>", "eos_token": "</s>"}
        with suppress(sandbox.TemplateRefusal):  # a sound template may take no tools, or no system prompt
            sandbox.render(template, variables | {"add_generation_prompt": True})
