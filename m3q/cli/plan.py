"""`m3q plan`: its flags and its tables."""

from pathlib import Path
from typing import Annotated, Any

from m3q import api
from m3q.cli import options
from m3q.cli.summary import table_lines
from m3q.cli.terminal import FAILED, Outcome, Terminal, conclude
from m3q.configs.budget import Budget
from m3q.configs.gpus import GIB
from m3q.configs.units import duration_text, parse_bits, size_text

_files = options.group("Files")
_SIZES = "Expert bits", "As stored", "Size"
_DENSE_KINDS = {
    "attention": "Attention",
    "shared_expert": "Shared experts",
    "dense_mlp": "Dense MLPs",
    "head": "Head",
    "embedding": "Embedding",
}
_SHARES = {
    "weights": "Weights",
    "kv_cache": "KV cache",
    "indexer_cache": "Indexer",
    "draft": "Draft",
    "headroom": "Headroom",
    "spare": "Spare",
}


def plan(
    source: options.SourceName = None,
    bits: Annotated[str | None, options.group("Budget")(metavar="BITS", help=options.BITS_HELP)] = None,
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
    output: Annotated[Path | None, _files("-o", "--output", help="Write a plan file, to edit or to follow.")] = None,
    measurement: Annotated[
        Path | None, _files(help="A saved measurement.", show_default="that of an output of this model here")
    ] = None,
    plot: Annotated[
        Path | None, _files(help="An SVG of predicted loss against size.", show_default="beside the plan file")
    ] = None,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Show what fits a size or a set of GPUs, from a config alone.

    Without --format it compares the formats, and its next command is for the one that loses less. It exits with 1 if
    nothing fits.

    Examples:
        m3q plan MiniMaxAI/MiniMax-M3 --gpus 2x96GB --context 40k
        m3q plan SRC --size 170GB -o plan.json
    """
    settings = options.flags_for(Budget, locals())

    def work(terminal: Terminal) -> Outcome:
        settings["bits"] = None if bits is None else parse_bits(bits, "--bits")
        name = options.given_or_demo(source, terminal)
        found = api.plan(name, output=output, measurement=measurement, plot=plot, progress=terminal, **settings)
        return Outcome(found, "\n".join(_lines(found)), 0 if found["fits"] else FAILED)

    conclude(work, as_json=as_json, debug=debug)


def _gib(count: int) -> str:
    return f"{count / GIB:.1f}"


def _sizes(found: dict[str, Any]) -> list[str]:
    return [f"{found['expert_bits']:.3f}", f"{found['stored_bits']:.3f}", size_text(found["total_bytes"])]


def _lines(found: dict[str, Any]) -> list[str]:
    gpus, title = found["gpus"], found["source"]
    if gpus:
        title += f" on {gpus['count']} × {gpus['name']}, for {gpus['concurrency']} × {gpus['context']:,} tokens"
    formats = {key: each for key, each in found["formats"].items() if "bits" in each}
    rows = formats | {f"{each['target']}, {each['dense_format']} beside it": each for each in found["alternatives"]}
    lines = [title, "", *_overview(rows, gpus), "", *_dense_widths(formats), ""]
    lines += [*_memory(rows, gpus), ""] if gpus else []
    advice = [f"{key}: {each['advice']}" for key, each in found["formats"].items() if each["advice"]]
    if not found["recommended"]:
        return [*lines, *advice]

    plan = formats[found["recommended"]]
    lines += [*advice, *_choice(plan, formats), "", *_quantizing(plan["quantizing"]), ""]
    lines += [f"Wrote {path}" for path in (found["output"], found["plot"]) if path]
    lines += [found["advice"]] if found["advice"] else []
    if not found["commands"]["quantize"]:
        return lines
    reuse = "      (with the measured run's own data flags, to reuse its measuring pass)"
    return [
        *lines,
        f"Next: {found['commands']['quantize']}",
        *([reuse] if plan["measured_format"] == plan["format"] else []),
        *(f"Then: {found['commands'][step]}" for step in ("convert", "serve")),
    ]


def _overview(rows: dict[str, Any], gpus: dict[str, Any] | None) -> list[str]:
    is_compared = sum(bool(each.get("relative_loss")) for each in rows.values()) > 1
    table = [["", "Fits", *_SIZES, "Loss", "A token reads", "Tokens/s ceiling"]]
    for name, each in rows.items():
        loss, ceiling = is_compared and each.get("relative_loss"), each["fits"] and each["tokens_per_second_ceiling"]
        cells = [name, "yes" if each["fits"] else "no", *_sizes(each), f"{loss:.2f}×" if loss else ""]
        table.append([*cells, size_text(each["bytes_per_token"]), f"{ceiling:,.0f}" if ceiling else ""])
    lines = table_lines(table, left=2)
    if is_compared:
        is_measured = any(each.get("measured_format") for each in rows.values())
        lines.append(f"  Loss is an estimate, from {'the measurement and ' * is_measured}each format's typical error.")
    if not any(each["fits"] for each in rows.values()):
        return lines
    if gpus and gpus["bandwidth"]:
        speed = f"{gpus['bandwidth'] / 1e9:,.0f} GB/s"
        lines.append(f"  The ceiling is for one request, at {speed} a GPU. Real decoding is slower.")
    else:
        how = "name the card in --gpus, or add its bandwidth, as in 2x96GB@1792GB/s" if gpus else "give --gpus"
        lines.append(f"  For a ceiling on tokens a second, {how}.")
    return lines


def _dense_widths(formats: dict[str, Any]) -> list[str]:
    kinds = [kind for kind in _DENSE_KINDS if any(kind in each["dense_widths"] for each in formats.values())]
    table = [["Mean bits", *map(_DENSE_KINDS.__getitem__, kinds)]]
    table += [[key, *(f"{each['dense_widths'][kind]:.2f}" for kind in kinds)] for key, each in formats.items()]
    note = "  These widths are assumed, as typical ones. quantize measures them, and the experts get the rest."
    return table_lines(table, left=1) + [note] * any(each["dense_widths_assumed"] for each in formats.values())


def _memory(rows: dict[str, Any], gpus: dict[str, Any]) -> list[str]:
    keys = [key for key in _SHARES if key == "spare" or any(it["each_gpu"][f"{key}_bytes"] for it in rows.values())]
    table = [["", *map(_SHARES.__getitem__, keys), "Cache tokens"]]
    for name, each in rows.items():
        share = each["each_gpu"]
        table.append([name, *(_gib(share[f"{key}_bytes"]) for key in keys), f"{share['cache_tokens']:,}"])
    usable, whole = _gib(gpus["usable_bytes"]), _gib(gpus["each_bytes"])
    return [*table_lines(table, left=1), f"  Estimates for each GPU, in GiB. vLLM can use {usable} of its {whole}."]


def _choice(plan: dict[str, Any], formats: dict[str, Any]) -> list[str]:
    """Say why this format is recommended, and give its bit widths and its loss."""
    key, lines = plan["format"], []
    fitting = sorted((each for each in formats.values() if each["fits"]), key=lambda each: each["relative_loss"])
    if (best := fitting[0]["format"]) != key:
        lines.append(f"This plan keeps to {key}. With --format {best}, it would lose less.")
    elif fitting[1:]:
        lines.append(f"This plan is for {key}, which loses less. --format {fitting[1]['format']} gives the other.")
    shares = ", ".join(f"{share:.1%} at {bits} bits" for bits, share in plan["widths"].items())
    lines.append(f"Widths: {shares}{'' if plan['curve'] else ' (if spread evenly; quantize measures where they go)'}.")
    if plan["curve"]:
        points = [[*_sizes(point), f"{point['loss']:.3g}"] for point in plan["curve"]]
        lines.append(f"Predicted loss: {plan['predicted_loss']:.3g}, an estimate of KL before tuning. At other sizes:")
        lines += table_lines([[*_SIZES, "Loss"], *points], left=0)
    return lines


def _quantizing(needs: dict[str, Any]) -> list[str]:
    least, most = map(duration_text, needs["seconds_range"])
    read, disk, source = (size_text(needs[f"{key}_bytes"]) for key in ("read", "disk", "source"))
    on_gpu, on_host = _gib(needs["gpu_bytes"]), _gib(needs["host_bytes"])
    return [
        "Quantizing on one H100, estimated:",
        f"  Time     {least} to {most}, if the disk reads {read} in that time",
        f"  Disk     {disk}, and {source} for the source (see --max-disk)",
        f"  Memory   {on_gpu} GiB on the GPU (see --max-memory), {on_host} GiB on the host",
    ]
