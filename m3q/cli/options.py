"""Arguments and flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

from m3q.cli.terminal import Terminal
from m3q.configs.effort import Effort
from m3q.configs.outputs import latest_output

Checkpoint = Annotated[
    str | None,
    Argument(
        metavar="[CKPT]",
        help="A folder, or a hub id with an optional @revision.",
        show_default="the newest output here",
    ),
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
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier m3q result, once the new one is complete.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
DebugFlag = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]


def given_or_latest(checkpoint: str | None, terminal: Terminal, *, prefer_unconverted: bool = False) -> str:
    if checkpoint is not None:
        return checkpoint
    found = latest_output(prefer_unconverted=prefer_unconverted)
    terminal.say(f"No checkpoint was given, so this takes {found.resolve()}.")
    return str(found.resolve())
