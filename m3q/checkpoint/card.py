"""The model card of an output, and the commands that serve and upload it. Untrusted names stay text."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml

from m3q.checkpoint.reader import is_own
from m3q.configs.card import FRONT_MATTER, NO_SCORES, PLOT_SIGNATURE, SCORES_HEADING, code_span
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.plan import UNQUANTIZED
from m3q.configs.units import size_text

_CONVERTED = "../served"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_HUB_SNAPSHOT = re.compile(r"/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/([0-9a-f]{40})$", re.ASCII)
_LONGEST_NAME = 96  # of a repository on the hub


@dataclass(frozen=True)
class Serving:
    """What a card says of the output's format, and of how to serve it."""

    description: str
    flags: Sequence[str]  # of `vllm serve`
    needs_plugin: bool
    has_tower: bool
    needs_converting: bool = False
    notes: Sequence[str] = ()


def serve_command(folder: str, flags: Sequence[str]) -> str:
    return shlex.join(["vllm", "serve", folder, *flags])


def upload_command(folder: Path) -> str:
    """With no owner in the name, the hub takes the account that is logged in."""
    return shlex.join(
        ["hf", "upload", model_name(folder), f"./{folder}" if str(folder).startswith("-") else str(folder)]
    )


def model_name(folder: Path) -> str:
    """The folder's name, in the characters that the hub allows."""
    name = re.sub(r"[.-]{2,}|\.(?=git$)", "-", re.sub(r"[^\w.-]+", "-", folder.resolve().name, flags=re.ASCII))
    return name.strip(".-")[:_LONGEST_NAME].strip(".-") or "model"


def base_model(source: Mapping[str, Any]) -> tuple[str, str] | None:
    """The hub id and revision of a manifest's source, if it was named by its id or lay in the hub's cache."""
    if source["revision"]:
        return source["name"], source["revision"]
    found = _HUB_SNAPSHOT.search(source["name"])
    return (f"{found[1]}/{found[2]}", found[3]) if found else None


def is_own_plot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return PLOT_SIGNATURE in file.read(1024)


def model_card(manifest: Manifest, serving: Serving, source_card: Path) -> str:
    """Write the card's text, with the licence of `source_card`. It does not name its folder, which may be renamed."""
    conversion, source, licence = manifest.conversion or {}, manifest.source, _licence_fields(source_card)
    name, revision = base_model(source) or (PurePath(source["name"]).name, None)
    licence_files = [file for file in manifest.files if file.upper().startswith(("LICEN", "COPYING"))]
    licence_parts = [code_span(licence[key]) for key in ("license", "license_name") if key in licence]
    licence_parts += [f"see {code_span(file)}" for file in licence_files]
    metadata = _metadata(manifest, serving, {"license": "other"} | licence if licence_files else licence)
    settings = {**conversion.get("made_with", {}), **manifest.settings}
    experts = f"{manifest.expert_bits:.3f} bits a weight, {manifest.stored_bits:.3f} as stored"
    title = f"at {manifest.expert_bits:.3g} bits" + (f", as {settings['target']}" if conversion else "")
    if (fewest := manifest.rounded_bits) and fewest < manifest.expert_bits:
        experts += f". **They were rounded to {fewest:.3g} bits before**, and keep what that lost."
        title += f", from {fewest:.3g} bits"
    facts = {
        "Source": code_span(name) + (f", revision {code_span(revision)}" if revision else ""),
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
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"]),
        f"# {code_span(name)}, {title}",
        f"Made by m3q {manifest.versions['m3q']}. `{MANIFEST_FILE}` has the full record.",
        "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items() if value)]),
        "## Serve",
        *_how_to_serve(serving, manifest.versions["m3q"]),
        SCORES_HEADING,
        NO_SCORES,
    ]
    if serving.notes:
        sections += ["## Notes", "\n".join(f"- {code_span(note)}" for note in serving.notes)]
    if manifest.left_out:
        sections += [
            "## Replaced or left out",
            "\n".join(f"- {code_span(k)}: {code_span(v)}" for k, v in manifest.left_out.items()),
        ]
    return "\n\n".join(sections) + "\n"


def _metadata(manifest: Manifest, serving: Serving, licence: Mapping[str, str]) -> dict[str, Any]:
    """What the hub reads. `m3q eval --update-card` adds `model-index`."""
    metadata: dict[str, Any] = dict(licence)
    if base := base_model(manifest.source):
        metadata["base_model"] = base[0]
        if manifest.adapters or manifest.is_rounded or manifest.expert_bits < UNQUANTIZED:
            metadata["base_model_relation"] = "finetune" if manifest.adapters else "quantized"
    task = "image-text-to-text" if serving.has_tower else "text-generation"
    # With no library named, the hub would show code for transformers, which refuses most outputs.
    return metadata | {"pipeline_tag": task, "library_name": "vllm", "tags": ["m3q"]}


def _how_to_serve(serving: Serving, version: str) -> list[str]:
    commands = [serve_command(".", serving.flags)]
    if serving.needs_converting:
        commands = [f"m3q convert . --target vllm-native -o {_CONVERTED}", serve_command(_CONVERTED, serving.flags)]
    if serving.needs_plugin:
        package = "path/to/m3q[vllm]"  # a bare name would fetch whatever a package index has under it
        why = f"vLLM needs m3q's plugin. Get the source of m3q {version} or later, which installs both."
    else:
        package, why = "vllm", "vLLM serves it with no plugin."
    where = "" if serving.needs_converting else ", or with its id on the hub in place of `.`"
    install = shlex.join(["pip", "install", package])
    return [f"{why} In this model's folder{where}:", "\n".join(["```", install, *commands, "```"])]


def _is_recipe(key: str, value: object) -> bool:
    """Digests say nothing to a reader."""
    return key not in ("source", "calibration", "plan") and value is not None and value is not False


def _licence_fields(card: Path) -> dict[str, str]:
    if not card.is_file() or not is_own(card, card.parent):
        return {}
    with card.open(encoding="utf-8", errors="replace") as file:
        front = FRONT_MATTER.match(file.read(1 << 20))
    try:
        found = yaml.load(front[1], yaml.BaseLoader) if front else None  # which builds only text, lists and mappings
    except (yaml.YAMLError, RecursionError):
        return {}
    fields = {key: found.get(key) for key in _LICENCE_KEYS} if isinstance(found, dict) else {}
    fields = {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in fields.items()}
    return {key: value for key, value in fields.items() if value and isinstance(value, str)}
