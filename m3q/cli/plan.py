"""`m3q plan`: its flags and its tables."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from m3q import api
from m3q.cli import options
from m3q.cli.summary import table_lines
from m3q.cli.terminal import FAILED, Outcome, Terminal, conclude
from m3q.configs.budget import Budget
from m3q.configs.gpus import GIB
from m3q.configs.units import duration_text, size_text

_HEADINGS = "", "Fits", "Expert bits", "As stored", "Size"
_SHARES = {
    "weights": "Weights",
    "kv_cache": "KV cache",
    "indexer_cache": "Indexer",
    "headroom": "Headroom",
    "spare": "Spare",
}


def plan(
    source: options.SourceName = None,
    bits: options.Bits = None,
    size: options.Size = None,
    gpus: options.GpusFlag = None,
    context: options.Context = None,
    concurrency: options.Concurrency = None,
    cache: options.CacheFlag = None,
    indexer_cache: options.IndexerCache = None,
    utilization: options.Utilization = None,
    vision: options.Vision = False,
    format: options.FormatFlag = None,
    dense_bits: options.DenseBits = None,
    group_size: options.GroupSize = None,
    mix: options.MixFlag = None,
    plan: options.PlanFlag = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write a plan file, to edit or to follow.")] = None,
    measurement: Annotated[
        Path | None, Option(help="A saved measurement.", show_default="that of an output of this model here")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="An SVG of predicted loss against size.", show_default="beside the plan file")
    ] = None,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Show what fits a size or a set of GPUs, from a config alone. Exits with 1 if nothing does."""
    settings = options.flags_for(Budget, locals())

    def work(terminal: Terminal) -> Outcome:
        name = options.given_or_demo(source, terminal)
        found = api.plan(name, output=output, measurement=measurement, plot=plot, progress=terminal, **settings)
        return Outcome(found, "\n".join(_lines(found)), 0 if found["fits"] else FAILED)

    conclude(work, as_json=as_json, debug=debug)


def _gib(count: int) -> str:
    return f"{count / GIB:.1f}"


def _row(name: str, found: dict[str, Any]) -> list[str]:
    cells = [name, "yes" if found["fits"] else "no", *_sizes(found)]
    if share := found["each_gpu"]:
        cells += [*(_gib(share[f"{key}_bytes"]) for key in _SHARES), f"{share['cache_tokens']:,}"]
    return cells


def _sizes(found: dict[str, Any]) -> list[str]:
    return [f"{found['expert_bits']:.3f}", f"{found['stored_bits']:.3f}", size_text(found["total_bytes"])]


def _lines(found: dict[str, Any]) -> list[str]:
    gpus, needs = found["gpus"], found["quantizing"]
    title = found["source"]
    if gpus:
        title += f" on {gpus['count']} × {gpus['name']}, for {gpus['concurrency']} × {gpus['context']:,} tokens"
    names = ["This plan", *(f"{each['target']}, {each['dense_format']} beside it" for each in found["alternatives"])]
    rows = [[*_HEADINGS, *([*_SHARES.values(), "Cache tokens"] if gpus else [])]]
    rows += map(_row, names, [found, *found["alternatives"]])
    lines = [title, "", *table_lines(rows, left=2)]
    if gpus:
        lines.append(f"  From Weights on, these are estimates for each GPU, in GiB of its {_gib(gpus['each_bytes'])}.")
    if not found["fits"]:
        return [*lines, "", found["advice"]]

    shares = ", ".join(f"{share:.1%} at {bits} bits" for bits, share in found["widths"].items())
    lines += [
        "",
        f"Widths: {shares}{'' if found['curve'] else ' (if spread evenly; quantize measures where they go)'}.",
    ]
    if found["curve"]:
        points = [[*_sizes(point), f"{point['loss']:.3g}"] for point in found["curve"]]
        lines += [f"Predicted loss: {found['predicted_loss']:.3g}, an estimate of KL before tuning. At other sizes:"]
        lines += table_lines([[*_HEADINGS[2:], "Loss"], *points], left=0)
    least, most = map(duration_text, needs["seconds_range"])
    read, disk, source = (size_text(needs[f"{key}_bytes"]) for key in ("read", "disk", "source"))
    on_gpu, on_host = _gib(needs["gpu_bytes"]), _gib(needs["host_bytes"])
    lines += [
        "",
        "Quantizing on one H100, estimated:",
        f"  Time     {least} to {most}, if the disk reads {read} in that time",
        f"  Disk     {disk}, and {source} for the source (see --max-disk)",
        f"  Memory   {on_gpu} GiB on the GPU (see --max-memory), {on_host} GiB on the host",
        "",
        *(f"Wrote {path}" for path in (found["output"], found["plot"]) if path),
    ]
    if not found["commands"]["quantize"]:
        return [*lines, found["advice"]]
    return [
        *lines,
        f"Next: {found['commands']['quantize']}",
        *(["      (with the measured run's own data flags, to reuse its measuring pass)"] if found["curve"] else []),
        *(f"Then: {found['commands'][step]}" for step in ("convert", "serve")),
    ]
