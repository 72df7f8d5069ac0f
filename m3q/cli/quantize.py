"""`m3q quantize`: its flags and its summary."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from m3q.cli import budget as flags
from m3q.cli import options
from m3q.cli.outcome import Outcome, conclude
from m3q.cli.summary import note_lines, size_data, size_lines
from m3q.cli.terminal import Terminal
from m3q.configs.budget import Mix
from m3q.configs.manifest import Manifest
from m3q.configs.recipe import Engine, Recipe
from m3q.configs.serve import Cache
from m3q.configs.units import duration_text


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
    seed: int = 0,
    overwrite: options.Overwrite = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Quantize a checkpoint's experts to a mean width. After an interruption, the same command goes on."""
    given = locals()

    def work(terminal: Terminal) -> Outcome:
        started = time.monotonic()
        recipe = Recipe(
            **flags.budget_fields(given),
            calib=tuple(calib or ()),
            samples=samples,
            seq_len=seq_len,
            effort=effort,
            engine=engine,
            device=device,
            seed=seed,
        )
        name = options.given_or_demo(source, terminal)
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
