"""The model card of an output. Names come from untrusted files, and stay text."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from m3q.checkpoint.reader import is_own
from m3q.configs.card import NO_SCORES, SCORES_HEADING, code_span
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.units import size_text

_CONVERTED = "../served"
_FRONT_MATTER = re.compile(r"\A\ufeff?---\r?\n(.*?)\n---", re.DOTALL)
_LICENCE_FIELD = re.compile(r"^(license(?:_name|_link)?):[ \t]*['\"]?([^'\"\r\n]+)", re.MULTILINE)


@dataclass(frozen=True)
class Serving:
    """What a card says of the output's format, and of how to serve it."""

    description: str
    flags: Sequence[str]  # of `vllm serve`
    needs_plugin: bool
    needs_converting: bool = False
    notes: Sequence[str] = ()


def serve_command(folder: str, flags: Sequence[str]) -> str:
    return shlex.join(["vllm", "serve", folder, *flags])


def model_card(manifest: Manifest, serving: Serving, source_card: Path) -> str:
    """Write the card's text, with the licence of `source_card`. It does not name its folder, which may be renamed."""
    conversion, source, licence = manifest.conversion or {}, manifest.source, _licence_fields(source_card)
    is_hub_id = bool(source["revision"])
    name = source["name"] if is_hub_id else PurePath(source["name"]).name
    metadata = {**licence, "tags": ["m3q"]}
    if is_hub_id:
        metadata |= {"base_model": name, "base_model_relation": "finetune" if manifest.adapters else "quantized"}
    licence_parts = [code_span(licence[key]) for key in ("license", "license_name") if key in licence]
    licence_parts += [
        f"see {code_span(file)}" for file in manifest.files if file.upper().startswith(("LICEN", "COPYING"))
    ]
    settings = {**conversion.get("made_with", {}), **manifest.settings}
    experts = f"{manifest.expert_bits:.3f} bits a weight, {manifest.stored_bits:.3f} as stored"
    title = f"as {settings['target']}" if conversion else f"at {manifest.expert_bits:.3g} bits"
    if (fewest := manifest.rounded_bits) and fewest < manifest.expert_bits:
        experts += f". **They were rounded to {fewest:.3g} bits before**, and keep what that lost."
        title += f", from {fewest:.3g} bits"
    facts = {
        "Source": code_span(name) + (f", revision {code_span(source['revision'])}" if is_hub_id else ""),
        "Merged adapter": ", ".join(map(code_span, manifest.adapters)),
        "Licence": f"The source's: {', '.join(licence_parts) or 'its files name none, so ask its publisher'}",
        "Format": serving.description,
        "Experts": experts,
        "Size": f"{size_text(manifest.total_bytes)}, from {size_text(source['total_bytes'])}",
        "Recipe": ", ".join(code_span(f"{key}={value}") for key, value in settings.items() if _is_recipe(key, value)),
    }
    if data := manifest.calibration:
        names = ", ".join(code_span(PurePath(name).name if name.startswith("/") else name) for name in data["sources"])
        facts["Calibration"] = f"{data['samples']} × {data['seq_len']} tokens of {names}"
    plugin = "Install m3q beside vLLM first: it holds the plugin. " if serving.needs_plugin else ""
    commands = [serve_command(".", serving.flags)]
    if serving.needs_converting:
        commands = [f"m3q convert . --target vllm-native -o {_CONVERTED}", serve_command(_CONVERTED, serving.flags)]
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"]),
        f"# {code_span(name)}, {title}",
        f"Made by m3q {manifest.versions['m3q']}. `{MANIFEST_FILE}` has the full record.",
        "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items() if value)]),
        "## Serve",
        f"{plugin}In this folder:",
        "\n".join(["```", *commands, "```"]),
        SCORES_HEADING,
        NO_SCORES,
    ]
    if serving.notes:
        sections += ["## Notes", "\n".join(f"- {code_span(note)}" for note in serving.notes)]
    if manifest.left_out:
        sections += [
            "## Left out of the source",
            "\n".join(f"- {code_span(k)}: {code_span(v)}" for k, v in manifest.left_out.items()),
        ]
    return "\n\n".join(sections) + "\n"


def _is_recipe(key: str, value: object) -> bool:
    """Digests say nothing to a reader."""
    return key not in ("source", "calibration", "plan") and value is not None and value is not False


def _licence_fields(card: Path) -> dict[str, str]:
    if not card.is_file() or not is_own(card, card.parent):
        return {}
    with card.open(encoding="utf-8", errors="replace") as file:
        front = _FRONT_MATTER.match(file.read(1 << 20))
    return {key: value.strip() for key, value in _LICENCE_FIELD.findall(front[1] if front else "")}
