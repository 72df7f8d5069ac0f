"""`m3q convert`: its flags and its summary."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from m3q import api
from m3q.cli import options
from m3q.cli.summary import note_lines, size_lines
from m3q.cli.terminal import Outcome, Terminal, conclude
from m3q.configs.budget import Cache
from m3q.configs.card import CARD_FILE
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.recipe import Activations, Conversion, DenseFormat, Dialect, RouterDtype, Target
from m3q.configs.units import duration_text

_target, _fp4 = options.group("Target"), options.group("With nvfp4 or mxfp4")


def convert(
    target: Annotated[Target, _target(help="vllm-native keeps values, bf16 decodes, nvfp4 and mxfp4 round experts.")],
    checkpoint: options.Checkpoint = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Output folder.", show_default="NAME-TARGET")] = None,
    text_only: Annotated[bool, _target("--text-only", help="Drop the vision tower.")] = False,
    link: Annotated[bool, _target(help="Hard-link unchanged shards, so that editing one edits the source's.")] = False,
    dialect: Annotated[Dialect | None, _fp4(help="Whose FP4 format.", show_default="modelopt for nvfp4")] = None,
    activations: Annotated[
        Activations | None,
        _fp4(help="fp4 is W4A4, and bf16 is W4A16.", show_default="fp4 for nvfp4 with calibration data"),
    ] = None,
    dense_format: Annotated[DenseFormat, _fp4(help="For the other linears, beside FP4 experts.")] = DenseFormat.BF16,
    router_dtype: Annotated[
        RouterDtype, _fp4(help="bf16 also counts the routing choices that it changes.")
    ] = RouterDtype.SOURCE,
    cache: Annotated[
        Cache | None, _target(metavar="bf16|fp8", help="The KV cache to serve it with.", show_default="as budgeted")
    ] = None,
    calib: options.Calib = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    effort: options.EffortFlag = None,
    device: options.Device = "auto",
    max_memory: options.MaxMemory = None,
    devices: options.Devices = None,
    max_disk: options.MaxDisk = None,
    lora: options.Lora = None,
    fresh: options.Fresh = False,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Write a checkpoint in a format that a server reads.

    It ends by verifying the result. After an interruption, it goes on.

    Examples:
        m3q convert CKPT --target vllm-native
        m3q convert MiniMaxAI/MiniMax-M2.7 --target nvfp4 -o m2-nvfp4
    """
    settings = options.flags_for(Conversion, locals())

    def work(terminal: Terminal) -> Outcome | None:
        name = options.given_or_latest(checkpoint, terminal, prefer_unconverted=True)
        found = api.convert(name, output=output, overwrite=overwrite, progress=terminal, **settings)
        if not found:
            return None
        manifest = Manifest.load(Path(found["output"], MANIFEST_FILE))
        has_gpus = (manifest.serving or {}).get("gpus")
        lines = [
            f"Finished {found['output']} in {duration_text(found['seconds'])}, verified when written.",
            f"  Format   {found['description']}",
            *size_lines(manifest),
            *note_lines(manifest, found["notes"]),
            f"Next: {found['next']}",
            *([] if has_gpus else ["(On several GPUs, use `m3q serve`, which adds the parallel sizes.)"]),
            *_upload_lines(found, manifest),
        ]
        return Outcome(found, "\n".join(lines))

    conclude(work, as_json=as_json, debug=debug, runs_layers=target in (Target.NVFP4, Target.MXFP4))


def _upload_lines(found: dict[str, Any], manifest: Manifest) -> list[str]:
    from m3q.checkpoint.card import base_model

    lines = [f"To put scores in its card: m3q eval {shlex.quote(found['output'])} --tasks kl --update-card"]
    if not base_model(manifest.source):
        lines.append(f"Its source was a folder, so add `base_model: OWNER/NAME` to the metadata in its {CARD_FILE}.")
    if found["needs_plugin"]:
        lines.append(f"Its users need m3q's plugin, so say in its {CARD_FILE} where they can get m3q.")
    return [*lines, f"To publish it: {found['upload']}"]
