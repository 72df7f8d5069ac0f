"""Arguments and flags that several commands share."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from m3q.cli.terminal import Terminal
from m3q.configs.budget import DEFAULT_CONTEXT, DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, Cache, Mix
from m3q.configs.manifest import latest_output
from m3q.configs.plan import DEFAULT_FORMAT
from m3q.configs.recipe import DEMO_MODEL, Effort


def group(name: str) -> Callable[..., Any]:
    """`typer.Option`, for flags that `--help` lists under this name."""
    return partial(Option, rich_help_panel=name)


_budget, _serving, _formats = group("Budget"), group("Serving, with --gpus"), group("Formats and bit widths")
calibration, hardware = group("Calibration and tuning"), group("Hardware")

Checkpoint = Annotated[
    str | None,
    Argument(
        metavar="CKPT",
        help="A folder, or a hub id with an optional @revision.",
        show_default="the newest output here",
    ),
]
SourceName = Annotated[
    str | None,
    Argument(metavar="SRC", help="A folder, or a hub id with an optional @revision.", show_default="the demo model"),
]
Calib = Annotated[
    list[str] | None,
    calibration(
        metavar="FILE|DATASET", help="Calibration data, or builtin; may be repeated.", show_default="a broad mix"
    ),
]
Samples = Annotated[int | None, calibration(help="Calibration windows.", show_default="by effort")]
SeqLen = Annotated[int | None, calibration(help="Tokens in a window.", show_default="by effort")]
EffortFlag = Annotated[
    Effort | None, calibration(help="rtn is plain rounding.", show_default="standard on a GPU, fast on a CPU")
]
Lora = Annotated[Path | None, calibration(metavar="DIR", help="Merge this PEFT adapter into the weights.")]
Fresh = Annotated[bool, calibration("--fresh", help="Measure again, and keep no measurement for other budgets.")]
Seed = Annotated[int, calibration(help="For drawing calibration windows and tokens.")]
Device = Annotated[str, hardware(metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]
MaxMemory = Annotated[str | None, hardware(metavar="SIZE", help="Use no more of the device's memory, such as 16GiB.")]
Devices = Annotated[str | None, hardware(metavar="LIST", help="Share the work between these GPUs, such as 0,1.")]
MaxDisk = Annotated[
    str | None, hardware(metavar="SIZE", help="Keep no more of a hub source on the disk, such as 100GB.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier m3q result, once the new one is complete.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
DebugFlag = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]

BITS_HELP = "Ceiling on the mean width of routed experts, scales not counted: 2 to 8; from 1.5 for trellis."
Size = Annotated[str | None, _budget(metavar="SIZE", help="Ceiling on the checkpoint's size, such as 170GB or 160GiB.")]
GpusFlag = Annotated[
    str | None, _budget(metavar="GPUS", help="What is to serve it: 2x96GB, 2xRTX-PRO-6000, 1xH200, or auto.")
]
PlanFlag = Annotated[Path | None, _budget(help="A plan file, with a budget, pinned widths or all of them.")]
Context = Annotated[
    str | None, _serving(metavar="TOKENS", help="Tokens in a request, such as 40k.", show_default=str(DEFAULT_CONTEXT))
]
Concurrency = Annotated[int | None, _serving(help="Requests of that length at once.", show_default="1")]
CacheFlag = Annotated[Cache | None, _serving(metavar="bf16|fp8", help="The type of the KV cache.", show_default="bf16")]
IndexerCache = Annotated[
    Cache | None, _serving(metavar="bf16|fp8", help="The type of M3's indexer cache.", show_default="as --cache")
]
Utilization = Annotated[
    float | None,
    _serving(help="The share of each GPU's memory that vLLM may use.", show_default="all but 2 GiB"),
]
Vision = Annotated[bool, _serving("--vision", help="Leave room for M3's vision tower.")]
Draft = Annotated[bool, _serving("--draft", help="Leave room for M3.1-Flash's draft model, and serve with it.")]
FormatFlag = Annotated[
    str | None,
    _formats(
        metavar="int|trellis",
        help="Of the routed experts. The trellis loses about half as much in the same bytes.",
        show_default=f"{DEFAULT_FORMAT} for quantize; plan compares both",
    ),
]
DenseBits = Annotated[
    str | None,
    _formats(
        metavar="BITS|auto",
        help="For attention, shared experts and dense MLPs; 16 leaves them. auto solves for them, the head and the "
        "embedding.",
        show_default=f"auto for a size or GPUs; {DEFAULT_DENSE_BITS} with --bits",
    ),
]
GroupSize = Annotated[
    int | None, _formats(help="Inputs that share a scale: 32, 64 or 128.", show_default=str(DEFAULT_GROUP_SIZE))
]
MixFlag = Annotated[
    Mix | None, _formats(help="Choose widths for each expert, or one for each layer.", show_default="expert")
]


def given_or_demo(source: str | None, terminal: Terminal) -> str:
    if source is None:
        terminal.say(f"No source was given, so this uses the demo model, {DEMO_MODEL}.")
    return DEMO_MODEL if source is None else source


def flags_for(kind: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that are fields of a settings class."""
    return {field.name: arguments[field.name] for field in fields(kind)}


def given_or_latest(checkpoint: str | None, terminal: Terminal, *, prefer_unconverted: bool = False) -> str:
    if checkpoint is not None:
        return checkpoint
    found = latest_output(prefer_unconverted=prefer_unconverted)
    terminal.say(f"No checkpoint was given, so this takes {found.resolve()}.")
    return str(found.resolve())
