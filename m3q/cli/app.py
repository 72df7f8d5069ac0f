"""The `m3q` command. Nothing here imports torch until a command runs, so that `--help` is instant."""

import os
from typing import Annotated

import typer

from m3q import __version__
from m3q.cli.chat import chat
from m3q.cli.convert import convert
from m3q.cli.eval import evaluate
from m3q.cli.plan import plan
from m3q.cli.quantize import quantize
from m3q.cli.serve import serve
from m3q.cli.terminal import Command
from m3q.cli.verify import inspect, verify
from m3q.configs.recipe import torchrun_place

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command in (plan, quantize, convert, evaluate, chat, serve, verify, inspect):
    app.command("eval" if command is evaluate else None, cls=Command)(command)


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
    """Fit MiniMax mixture-of-experts checkpoints to the GPUs you own."""
    if torchrun_place() and context.invoked_subcommand not in ("quantize", "convert"):
        context.fail(f"Run `m3q {context.invoked_subcommand}` without torchrun. Only quantize and convert use ranks.")


def main() -> None:
    # Large tensors then come in huge pages. In a virtual machine, faulting in small ones takes as long as the sums.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    app(prog_name="m3q")
