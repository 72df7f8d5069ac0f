"""The model card of a converted checkpoint. Names come from untrusted files, and stay text."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath

from m3q.checkpoint.reader import is_own
from m3q.configs.card import SCORES_HEADING, code_span
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.units import size_text

SOURCE_CARD_FILE = "README.source.md"
_FRONT_MATTER = re.compile(r"\A\ufeff?---\r?\n(.*?)\n---", re.DOTALL)
_LICENCE_FIELD = re.compile(r"^(license(?:_name|_link)?):[ \t]*['\"]?([^'\"\r\n]+)", re.MULTILINE)


def serve_command(folder: str, flags: Sequence[str]) -> str:
    return shlex.join(["vllm", "serve", folder, *flags])


def model_card(manifest: Manifest, source_card: Path) -> str:
    """`source_card` supplies the licence. The card does not name its own folder, which may be renamed or uploaded."""
    conversion, source, licence = manifest.conversion or {}, manifest.source, _licence_fields(source_card)
    is_hub_id = bool(source["revision"])
    name = source["name"] if is_hub_id else PurePath(source["name"]).name
    metadata = {**licence, "tags": ["m3q"]}
    if is_hub_id:
        metadata |= {"base_model": name, "base_model_relation": "quantized"}
    licence_parts = [code_span(licence[key]) for key in ("license", "license_name") if key in licence]
    licence_parts += [
        f"see {code_span(file)}" for file in manifest.files if file.upper().startswith(("LICEN", "COPYING"))
    ]
    settings = {**conversion["made_with"], **manifest.settings}
    facts = {
        "Source": code_span(name) + (f", revision {code_span(source['revision'])}" if is_hub_id else ""),
        "Licence": f"The source's: {', '.join(licence_parts) or 'its files name none, so ask its publisher'}",
        "Format": conversion["description"],
        "Experts": f"{manifest.expert_bits:.3f} bits a weight, {manifest.stored_bits:.3f} as stored",
        "Size": f"{size_text(manifest.total_bytes)}, from {size_text(source['total_bytes'])}",
        "Recipe": ", ".join(code_span(f"{key}={value}") for key, value in settings.items() if _is_recipe(key, value)),
    }
    if data := manifest.calibration:
        names = ", ".join(code_span(PurePath(name).name if name.startswith("/") else name) for name in data["sources"])
        facts["Calibration"] = f"{data['samples']} × {data['seq_len']} tokens of {names}"
    plugin = "Install m3q beside vLLM first: it holds the plugin. " if conversion["needs_plugin"] else ""
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"]),
        f"# {code_span(name)}, as {manifest.settings['target']}",
        f"Made by m3q {manifest.versions['m3q']}. `{MANIFEST_FILE}` has the full record.",
        "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items())]),
        "## Serve",
        f"{plugin}In this folder:\n\n```\n{serve_command('.', conversion['serve_flags'])}\n```",
        SCORES_HEADING,
        "None have been measured. `m3q eval --update-card` adds them here.",
    ]
    if conversion["notes"]:
        sections += ["## Notes", "\n".join(f"- {code_span(note)}" for note in conversion["notes"])]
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
