"""The `m3q` command. Nothing here imports torch until a command runs, so that `--help` is instant."""

import os
from typing import Annotated

import typer

from m3q import __version__
from m3q.cli.chat import chat
from m3q.cli.convert import convert
from m3q.cli.eval import evaluate
from m3q.cli.help import CommandWithHelp
from m3q.cli.plan import plan
from m3q.cli.quantize import quantize
from m3q.cli.serve import serve
from m3q.cli.verify import inspect, verify
from m3q.configs.recipe import torchrun_place

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (plan, quantize, convert, evaluate, chat, serve, verify, inspect):
    app.command("eval" if command is evaluate else None, cls=CommandWithHelp)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"m3q {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fit MiniMax mixture-of-experts checkpoints to the GPUs you own.

    Start with `m3q plan MiniMaxAI/MiniMax-M3 --gpus 2x96GB`, which prints the commands that follow it.
    """
    if torchrun_place() and context.invoked_subcommand not in ("quantize", "convert"):
        context.fail(f"Run `m3q {context.invoked_subcommand}` without torchrun. Only quantize and convert use ranks.")


def main() -> None:
    # Large tensors then come in huge pages. In a virtual machine, faulting in small ones takes as long as the sums.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # scipy factorizes Hessians between torch's products. The idle threads of each would spin against the other's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    app(prog_name="m3q")
