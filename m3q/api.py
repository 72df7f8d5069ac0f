"""m3q's commands as functions. These names, and no others in the package, are kept stable.

`settings` are the command's flags, with underscores. Each function returns what the command prints with `--json`.
torch is imported when one is called.
"""

import json
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from m3q.configs.budget import Budget, ServeSettings
from m3q.configs.evaluation import ChatSettings, Evaluation
from m3q.configs.manifest import Manifest
from m3q.configs.progress import QUIET, Progress
from m3q.configs.recipe import Conversion, Recipe, is_follower, torchrun_place
from m3q.configs.settings import settings_of
from m3q.configs.units import user_path
from m3q.errors import CheckError, InputError, RunError

__all__ = [
    "CheckError",
    "InputError",
    "Progress",
    "RunError",
    "chat",
    "convert",
    "evaluate",
    "inspect",
    "plan",
    "quantize",
    "rehearse",
    "serve_command",
    "verify",
]

Place = str | Path  # a folder or file; for a checkpoint, also a hub id
Result = dict[str, Any]


def plan(
    source: Place,
    *,
    output: Place | None = None,
    measurement: Place | None = None,
    plot: Place | None = None,
    progress: Progress = QUIET,
    **settings: Any,
) -> Result:
    if isinstance(settings.get("bits"), list | tuple):
        raise InputError("plan takes one size at a time. Run it for each; only quantize takes several --bits.")
    budget = settings_of(Budget, settings)
    from m3q.quantize.plan import plan as run

    return _as_json(run(str(source), budget, _path(output), _path(measurement), _path(plot), progress=progress))


def quantize(
    source: Place, *, output: Place | None = None, overwrite: bool = False, progress: Progress = QUIET, **settings: Any
) -> Result:
    """Under torchrun every rank calls it, and all but rank 0 get an empty result."""
    if isinstance(settings.get("bits"), list | tuple):
        return _quantize_several(source, output, overwrite, progress, settings)
    recipe, started = settings_of(Recipe, settings), time.monotonic()
    from m3q.quantize.run import quantize as run

    if is_follower():
        return _follow(recipe.own_device)
    folder, manifest = run(str(source), recipe, _path(output), overwrite=overwrite, progress=progress)
    return _quantized(folder, manifest, time.monotonic() - started)


def _quantize_several(
    source: Place, output: Place | None, overwrite: bool, progress: Progress, given: Result
) -> Result:
    recipes, started = [settings_of(Recipe, given | {"bits": bits}) for bits in given["bits"]], time.monotonic()
    if not recipes or any(recipe.bits is None for recipe in recipes):
        raise InputError(f"--bits is {given['bits']!r:.80}. Give one number or more.")
    from m3q.quantize.several import quantize_several as run

    if is_follower():
        return _follow(recipes[0].own_device)
    made = run(str(source), recipes, _path(output), overwrite=overwrite, progress=progress)
    return {"outputs": [_quantized(*each) for each in made], "seconds": time.monotonic() - started}


def rehearse(
    source: Place, *, output: Place | None = None, overwrite: bool = False, progress: Progress = QUIET, **settings: Any
) -> Result:
    """`m3q quantize --rehearse`."""
    if isinstance(settings.get("bits"), list | tuple):
        raise InputError("--rehearse forecasts one output. Give --bits one number, such as the largest.")
    recipe = settings_of(Recipe, settings)
    if torchrun_place():
        raise InputError("--rehearse works on one machine. Run it without torchrun, with --devices.")
    from m3q.rehearse import rehearse as run

    return run(str(source), recipe, _path(output), overwrite=overwrite, progress=progress)


def convert(
    checkpoint: Place,
    *,
    target: str,
    output: Place | None = None,
    overwrite: bool = False,
    progress: Progress = QUIET,
    **settings: Any,
) -> Result:
    conversion, started = settings_of(Conversion, settings | {"target": target}), time.monotonic()
    if not conversion.rounds and (conversion.calib or conversion.samples or conversion.seq_len or conversion.effort):
        progress.say(f"{target} rounds nothing, so the calibration and effort flags have no effect.")
    from m3q.checkpoint import card
    from m3q.convert.result import serve_flags_of
    from m3q.convert.run import convert as run

    if is_follower():
        return _follow(conversion.own_device)
    folder, manifest = run(str(checkpoint), conversion, _path(output), overwrite=overwrite, progress=progress)
    record, serve = manifest.conversion or {}, card.serve_command(str(folder), serve_flags_of(folder, manifest))
    result = _written(folder, manifest, time.monotonic() - started, serve)
    result |= {key: record[key] for key in ("quant_method", "description", "needs_plugin", "notes")}
    for key in ("routing_choices", "routing_changed"):
        if counts := [layer[key] for layer in manifest.layers.values() if key in layer]:
            result[key] = sum(counts)
    return {
        "target": conversion.target.value,
        **result,
        "left_out": manifest.left_out,
        "upload": card.upload_command(folder),
    }


def verify(
    checkpoint: Place, *, source: Place | None = None, headers_only: bool = False, progress: Progress = QUIET
) -> Result:
    """A checkpoint that fails raises nothing: see `ok`."""
    from m3q.convert.verify.run import verify as run

    found = run(str(checkpoint), None if source is None else str(source), headers_only=headers_only, progress=progress)
    verdict = {"ok": not found.problems, "needs_plugin": bool(found.plugin_reason)}
    return {"checkpoint": str(checkpoint), **verdict, **asdict(found)}


def inspect(checkpoint: Place) -> Result:
    from m3q.convert.inspect import inspect as run

    return _as_json({"checkpoint": str(checkpoint), **asdict(run(str(checkpoint)))})


def evaluate(
    *checkpoints: Place,
    tasks: str | Sequence[str],
    output: Place | None = None,
    progress: Progress = QUIET,
    **settings: Any,
) -> Result:
    """`m3q eval`. A gate that fails raises nothing: see `ok`."""
    evaluation = settings_of(Evaluation, settings | {"tasks": tasks})
    if not checkpoints:
        raise InputError("No checkpoint was given. Name a folder or hub id.")
    from m3q.eval.run import evaluate as run

    folder, report = run(list(map(str, checkpoints)), evaluation, _path(output), progress=progress)
    return _as_json(report | {"output": str(folder)})


def chat(checkpoint: Place, *, prompt: str, progress: Progress = QUIET, **settings: Any) -> Result:
    """`m3q chat --prompt`."""
    asked = settings_of(ChatSettings, settings)
    from m3q.eval.chat import ChatSession

    session = ChatSession(str(checkpoint), asked, progress)
    return {"checkpoint": session.model.name, **session.reply(prompt)}


def serve_command(checkpoint: Place, **settings: Any) -> Result:
    """`m3q serve --print`."""
    asked = settings_of(ServeSettings, settings)
    from m3q.loaders.command import serve_command as run

    command, notes = run(str(checkpoint), asked)
    return {"command": command, "notes": notes}


def _follow(device: str) -> Result:
    from m3q.quantize.pipeline import follow_torchrun

    follow_torchrun(device)
    return {}


def _path(given: Place | None) -> Path | None:
    return None if given is None else user_path(given)


def _as_json(result: Result) -> Result:
    """Turn keys into text and tuples into lists, as a program that reads `--json` has them."""
    return json.loads(json.dumps(result))


def _quantized(folder: Path, manifest: Manifest, seconds: float) -> Result:
    return _written(folder, manifest, seconds, f"m3q convert {shlex.quote(str(folder))} --target vllm-native")


def _written(folder: Path, manifest: Manifest, seconds: float, next_command: str) -> Result:
    sizes = {key: getattr(manifest, key) for key in ("expert_bits", "stored_bits", "total_bytes")}
    sizes["widths"] = {str(bits): share for bits, share in manifest.bit_width_shares().items()}
    more = {"unreached_experts": manifest.unreached_experts(), "seconds": seconds}
    return {"output": str(folder), **sizes, **more, "next": next_command}
