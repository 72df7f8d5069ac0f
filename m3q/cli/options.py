"""Arguments and flags that several commands share."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Option

from m3q.cli.terminal import Terminal
from m3q.configs.effort import Effort
from m3q.configs.outputs import latest_output
from m3q.configs.recipe import DEMO_MODEL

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
    Option(metavar="FILE|DATASET", help="Calibration data; may be repeated.", show_default="a broad mix"),
]
Samples = Annotated[int | None, Option(help="Calibration windows.", show_default="by effort")]
SeqLen = Annotated[int | None, Option(help="Tokens in a window.", show_default="by effort")]
EffortFlag = Annotated[
    Effort | None, Option(help="rtn is plain rounding.", show_default="standard on a GPU, fast on a CPU")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
MaxMemory = Annotated[str | None, Option(help="Use no more of the device's memory, such as 16GiB.")]
Seed = Annotated[int, Option(help="For drawing calibration windows and tokens.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier m3q result, once the new one is complete.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
DebugFlag = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]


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
