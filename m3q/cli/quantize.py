"""`m3q quantize`: its flags and its summary."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from m3q import api
from m3q.cli import options
from m3q.cli.summary import experts_line, note_lines, size_lines
from m3q.cli.terminal import Outcome, Terminal, conclude
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.recipe import Engine, Recipe
from m3q.configs.units import duration_text, parse_bits, size_text


def quantize(
    source: options.SourceName = None,
    bits: Annotated[
        str | None,
        Option(
            metavar="BITS[,BITS...]",
            help=f"{options.BITS_HELP} Several, as in 2.5,3.2,4, give an output each from one measurement.",
            rich_help_panel="Budget",
        ),
    ] = None,
    size: options.Size = None,
    gpus: options.GpusFlag = None,
    context: options.Context = None,
    concurrency: options.Concurrency = None,
    cache: options.CacheFlag = None,
    indexer_cache: options.IndexerCache = None,
    utilization: options.Utilization = None,
    vision: options.Vision = False,
    draft: options.Draft = False,
    format: options.FormatFlag = None,
    dense_bits: options.DenseBits = None,
    group_size: options.GroupSize = None,
    mix: options.MixFlag = None,
    plan: options.PlanFlag = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", help="Output folder; with several --bits, their parent.", show_default="NAME-BITSbit"),
    ] = None,
    calib: options.Calib = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = None,
    effort: options.EffortFlag = None,
    engine: Annotated[Engine, options.calibration(help="Whose tuner rounds the weights.")] = Engine.M3Q,
    device: options.Device = "auto",
    devices: options.Devices = None,
    max_memory: options.MaxMemory = None,
    max_disk: options.MaxDisk = None,
    lora: options.Lora = None,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Try everything on the first layers, and forecast the run.")
    ] = False,
    fresh: options.Fresh = False,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Quantize a checkpoint's experts to a mean width. After an interruption, the same command goes on.

    Examples:
        m3q quantize MiniMaxAI/MiniMax-M3 --gpus 2x96GB --format trellis --rehearse
        m3q quantize SRC --bits 3.2 --calib chats.jsonl -o out
    """
    settings = options.flags_for(Recipe, locals())

    def work(terminal: Terminal) -> Outcome | None:
        settings["bits"] = None if bits is None else parse_bits(bits, "--bits")
        run = api.rehearse if rehearse else api.quantize
        name = options.given_or_demo(source, terminal)
        found = run(name, output=output, overwrite=overwrite, progress=terminal, **settings)
        return Outcome(found, "\n".join((_forecast if rehearse else _summary)(found))) if found else None

    conclude(work, as_json=as_json, debug=debug, runs_layers=True)


def _summary(found: dict[str, Any]) -> list[str]:
    outputs = found.get("outputs", [found])
    lines = [line for each in outputs for line in _output_lines(each)]
    if "outputs" not in found:
        return [*lines, f"Next: {found['next']}", "(Or `m3q serve` it as it is, with m3q installed beside vLLM.)"]
    compare = shlex.join(["m3q", "eval", *(each["output"] for each in outputs), "--tasks", "kl"])
    return [*lines, f"Next: {compare}", "(That compares them. Then `m3q convert` or `m3q serve` the one you choose.)"]


def _output_lines(found: dict[str, Any]) -> list[str]:
    manifest = Manifest.load(Path(found["output"], MANIFEST_FILE))
    heading = f"Finished {found['output']} in {duration_text(found['seconds'])}."
    return [heading, *size_lines(manifest), *note_lines(manifest)]


def _forecast(found: dict[str, Any]) -> list[str]:
    work, reading = duration_text(found["estimated_seconds"]), duration_text(found["estimated_read_seconds"])
    rate = size_text(found["read_bytes_per_second"])
    assumed = "           Both assume typical dense widths. The run measures them, within the same budget."
    return [
        f"Quantized, converted and verified {found['rehearsed_layers']} of {found['total_layers']} layers in "
        f"{duration_text(found['seconds'])}, and kept nothing. The full run:",
        experts_line(found),
        f"  Size     {size_text(found['total_bytes'])}",
        *[assumed] * found["dense_widths_assumed"],
        f"  Time     about {work}, by extrapolation",
        f"  Reading  up to {reading} at the {rate}/s seen here, partly during that time",
        *(f"  Warning  {warning}" for warning in found["warnings"]),
        "Next: the same command without --rehearse.",
    ]
