"""`m3q quantize`: its flags and its summary."""

import shlex
import time
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from m3q.cli import budget as flags
from m3q.cli import options
from m3q.cli.outcome import Outcome, conclude
from m3q.cli.rehearsal import rehearsal_summary
from m3q.cli.summary import note_lines, size_data, size_lines
from m3q.cli.terminal import Terminal
from m3q.configs.budget import Mix
from m3q.configs.manifest import Manifest
from m3q.configs.paths import user_path
from m3q.configs.recipe import Engine, Recipe, parse_devices
from m3q.configs.serve import Cache
from m3q.configs.torchrun import is_follower, torchrun_place
from m3q.configs.units import duration_text
from m3q.errors import InputError

_scale = partial(Option, rich_help_panel="At full size")


def quantize(
    source: options.SourceName = None,
    bits: flags.Bits = None,
    size: flags.Size = None,
    gpus: flags.GpusFlag = None,
    context: flags.Context = None,
    concurrency: flags.Concurrency = 1,
    cache: flags.CacheFlag = Cache.BF16,
    indexer_cache: flags.IndexerCache = None,
    utilization: flags.Utilization = Recipe.utilization,
    vision: flags.Vision = False,
    dense_bits: flags.DenseBits = None,
    group_size: flags.GroupSize = None,
    mix: flags.MixFlag = Mix.EXPERT,
    plan: flags.PlanFlag = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Output folder.", show_default="NAME-BITSbit")] = None,
    calib: options.Calib = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    effort: options.EffortFlag = None,
    engine: Annotated[Engine, Option(help="Whose tuner rounds the weights.")] = Engine.M3Q,
    device: options.Device = "auto",
    devices: Annotated[str | None, _scale(help="Share the work between these GPUs, such as 0,1.")] = None,
    max_memory: options.MaxMemory = None,
    max_disk: Annotated[str | None, _scale(help="Keep no more of a hub source on the disk, such as 100GB.")] = None,
    lora: Annotated[Path | None, Option(metavar="DIR", help="Merge this PEFT adapter into the weights.")] = None,
    rehearse: Annotated[
        bool, _scale("--rehearse", help="Try everything on the first layers, and forecast the run.")
    ] = False,
    fresh: Annotated[bool, Option("--fresh", help="Measure again, and keep no measurement for other budgets.")] = False,
    seed: int = 0,
    overwrite: options.Overwrite = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Quantize a checkpoint's experts to a mean width. After an interruption, the same command goes on."""
    given = locals()

    def work(terminal: Terminal) -> Outcome | None:
        started = time.monotonic()
        recipe = Recipe(
            **flags.budget_fields(given),
            calib=tuple(calib or ()),
            samples=samples,
            seq_len=seq_len,
            effort=effort,
            engine=engine,
            device=device,
            devices=parse_devices(devices) if devices is not None else (),
            max_memory=options.optional_size(max_memory, "--max-memory"),
            max_disk=options.optional_size(max_disk, "--max-disk"),
            lora=lora and user_path(lora),
            reuses_measurement=not fresh,
            seed=seed,
        )
        if rehearse and torchrun_place():
            raise InputError("--rehearse works on one machine. Run it without torchrun, with --devices.")
        if is_follower():
            from m3q.quantize.follower import follow_torchrun

            follow_torchrun(recipe.own_device)
            return None
        name = options.given_or_demo(source, terminal)
        if rehearse:
            from m3q.rehearsal.run import rehearse as try_out

            return rehearsal_summary(try_out(name, recipe, output, overwrite=overwrite, progress=terminal))
        from m3q.quantize.run import quantize as run

        folder, manifest = run(name, recipe, output, overwrite=overwrite, progress=terminal)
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
