"""`m3q quantize`: its flags and its summary."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from m3q.cli import options
from m3q.cli.outcome import Outcome, conclude
from m3q.cli.summary import note_lines, size_data, size_lines
from m3q.cli.terminal import Terminal
from m3q.configs.manifest import Manifest
from m3q.configs.paths import user_path
from m3q.configs.recipe import DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, DEMO_MODEL, Engine, Mix, Recipe
from m3q.configs.units import duration_text


def quantize(
    source: Annotated[
        str | None, Argument(metavar="[SRC]", help="A folder, or a hub id with an optional @revision.")
    ] = None,
    bits: Annotated[
        float | None,
        Option(help="Ceiling on the mean width of routed-expert weights, scales not counted: 2 to 8."),
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Output folder.", show_default="NAME-BITSbit")] = None,
    dense_bits: Annotated[
        int | None,
        Option(
            help="Width of attention, shared-expert and dense MLP matrices; 16 leaves them alone.",
            show_default=str(DEFAULT_DENSE_BITS),
        ),
    ] = None,
    group_size: Annotated[
        int | None,
        Option(help="Inputs that share a scale: 32, 64 or 128.", show_default=str(DEFAULT_GROUP_SIZE)),
    ] = None,
    mix: Annotated[Mix, Option(help="Choose widths for each expert, or one for each layer.")] = Mix.EXPERT,
    calib: options.Calib = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    effort: options.EffortFlag = None,
    engine: Annotated[Engine, Option(help="Whose tuner rounds the weights.")] = Engine.M3Q,
    plan: Annotated[Path | None, Option(help="Take the widths from this plan file.")] = None,
    device: options.Device = "auto",
    seed: int = 0,
    overwrite: options.Overwrite = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Quantize a checkpoint's experts to a mean width. After an interruption, the same command goes on."""

    def work(terminal: Terminal) -> Outcome:
        started = time.monotonic()
        recipe = Recipe(
            bits=bits,
            dense_bits=dense_bits,
            group_size=group_size,
            mix=mix,
            calib=tuple(calib or ()),
            samples=samples,
            seq_len=seq_len,
            effort=effort,
            engine=engine,
            plan=plan and user_path(plan),
            device=device,
            seed=seed,
        )
        if source is None:
            terminal.say(f"No source was given, so this uses the demo model, {DEMO_MODEL}.")
        from m3q.quantize.run import quantize as run

        folder, manifest = run(source or DEMO_MODEL, recipe, output, overwrite=overwrite, progress=terminal)
        return _summary(folder, manifest, time.monotonic() - started)

    conclude(work, as_json=as_json, debug=debug, runs_layers=True)


def _summary(folder: Path, manifest: Manifest, seconds: float) -> Outcome:
    next_command = f"m3q convert {shlex.quote(str(folder))} --target vllm-native"
    lines = [
        f"Finished {folder} in {duration_text(seconds)}.",
        *size_lines(manifest),
        *note_lines(manifest),
        f"Next: {next_command}",
        "(Or `m3q serve` it as it is. Without m3q's plugin, vLLM misreads this folder.)",
    ]
    return Outcome(size_data(folder, manifest) | {"seconds": seconds, "next": next_command}, "\n".join(lines))
