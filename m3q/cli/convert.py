"""`m3q convert`: its flags and its summary."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from m3q.cli import options
from m3q.cli.outcome import Outcome, conclude
from m3q.cli.summary import note_lines, size_data, size_lines
from m3q.cli.terminal import Terminal
from m3q.configs.conversion import Activations, Conversion, DenseFormat, Dialect, RouterDtype, Target
from m3q.configs.manifest import Manifest
from m3q.configs.units import duration_text


def convert(
    target: Annotated[Target, Option(help="vllm-native and bf16 change no value; nvfp4 and mxfp4 round the experts.")],
    checkpoint: options.Checkpoint = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Output folder.", show_default="NAME-TARGET")] = None,
    text_only: Annotated[bool, Option("--text-only", help="Drop the vision tower.")] = False,
    link: Annotated[bool, Option(help="Clone or hard-link the shards that do not change.")] = True,
    dialect: Annotated[Dialect | None, Option(help="Whose FP4 format.", show_default="modelopt for nvfp4")] = None,
    activations: Annotated[
        Activations | None,
        Option(help="fp4 is W4A4, and bf16 is W4A16.", show_default="fp4 for nvfp4 with calibration data"),
    ] = None,
    dense_format: Annotated[DenseFormat, Option(help="For the other linears, beside FP4 experts.")] = DenseFormat.BF16,
    router_dtype: Annotated[
        RouterDtype, Option(help="bf16 also counts the routing choices that it changes.")
    ] = RouterDtype.SOURCE,
    calib: options.Calib = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    effort: options.EffortFlag = None,
    device: options.Device = "auto",
    max_memory: options.MaxMemory = None,
    seed: int = 0,
    overwrite: options.Overwrite = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Write a checkpoint in a format that a server reads, and verify it. After an interruption, it goes on."""

    def work(terminal: Terminal) -> Outcome:
        started = time.monotonic()
        conversion = Conversion(
            target=target,
            dialect=dialect,
            activations=activations,
            dense_format=dense_format,
            router_dtype=router_dtype,
            text_only=text_only,
            link=link,
            calib=tuple(calib or ()),
            samples=samples,
            seq_len=seq_len,
            effort=effort,
            device=device,
            max_memory=options.optional_size(max_memory, "--max-memory"),
            seed=seed,
        )
        if not conversion.scheme and (calib or samples or seq_len or effort):
            terminal.say(f"{target} rounds nothing, so the calibration and effort flags have no effect.")
        name = options.given_or_latest(checkpoint, terminal, prefer_unconverted=True)
        from m3q.convert.run import convert as run

        return _summary(
            *run(name, conversion, output, overwrite=overwrite, progress=terminal), time.monotonic() - started
        )

    conclude(work, as_json=as_json, debug=debug, runs_layers=target in (Target.NVFP4, Target.MXFP4))


def _summary(folder: Path, manifest: Manifest, seconds: float) -> Outcome:
    from m3q.convert.card import serve_command

    record = manifest.conversion or {}
    command = serve_command(str(folder), record["serve_flags"])
    lines = [
        f"Finished {folder} in {duration_text(seconds)}, and verified its weights and config.",
        f"  Format   {record['format']}",
        *size_lines(manifest),
        *note_lines(manifest, record["notes"]),
        f"Next: {command}",
    ]
    data = {"target": manifest.settings["target"], **size_data(folder, manifest), "seconds": seconds, "next": command}
    data |= {key: record[key] for key in ("quant_method", "format", "needs_plugin", "notes")}
    for key in ("routing_choices", "routing_changed"):
        if counts := [layer[key] for layer in manifest.layers.values() if key in layer]:
            data[key] = sum(counts)
    return Outcome(data | {"left_out": manifest.left_out}, "\n".join(lines))
