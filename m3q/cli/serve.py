"""`m3q serve`: its flags. It then becomes `vllm serve`, so that signals and the exit status are vLLM's own."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from m3q import api
from m3q.cli import options
from m3q.cli.terminal import Outcome, Terminal, conclude
from m3q.configs.budget import Cache, ServeSettings
from m3q.errors import InputError

_serving, _on_load = options.group("Serving"), options.group("Rounding on load, to try a size")


def serve(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="CKPT -- VLLM ARGUMENTS",
            show_default="the newest output here",
            help="A folder or hub id. vLLM's own arguments follow `--`, and win.",
        ),
    ] = None,
    only_print: Annotated[bool, _serving("--print", help="Show the command, and start nothing.")] = False,
    gpus: Annotated[
        str | None,
        _serving(
            metavar="GPUS",
            help="How many GPUs to use, or which: 2x96GB.",
            show_default="all here, or else the budget's",
        ),
    ] = None,
    cache: Annotated[
        Cache, _serving(help="For the KV and indexer caches. auto is the budget's, or bf16.")
    ] = Cache.AUTO,
    draft: Annotated[
        bool | None,
        _serving("--draft/--no-draft", help="Speculate with M3.1-Flash's draft model.", show_default="the budget's"),
    ] = None,
    bits: Annotated[
        float | None, _on_load(help="Round an unquantized or FP8 checkpoint on load, to this mean.")
    ] = None,
    plan: Annotated[Path | None, _on_load(help="The same, with the widths of this plan file.")] = None,
    dense_bits: Annotated[int | None, _on_load(help="With --bits: as in quantize.")] = None,
    group_size: Annotated[int | None, _on_load(help="With --bits: as in quantize.")] = None,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Start `vllm serve` as a checkpoint was budgeted. It listens on 127.0.0.1 unless given --host.

    Examples:
        m3q serve CKPT
        m3q serve CKPT --print --gpus 2x96GB -- --port 8080
    """
    vllm_args = list(words or ())
    checkpoint = vllm_args.pop(0) if vllm_args and not vllm_args[0].startswith("-") else None
    settings = options.flags_for(ServeSettings, locals())

    def work(terminal: Terminal) -> Outcome:
        name = options.given_or_latest(checkpoint, terminal)
        program = None if only_print else _vllm_program()
        found = api.serve_command(name, **settings)
        command = found["command"]
        for note in found["notes"]:
            terminal.say(note)
        if program:
            terminal.say(shlex.join(command))
            if as_json:
                print(json.dumps(found), file=sys.__stdout__, flush=True)
            os.execv(program, command)
        return Outcome(found, shlex.join(command))

    conclude(work, as_json=as_json, debug=debug)


def _vllm_program() -> str:
    """The one beside this Python comes first, since only that one has the plugin."""
    if program := shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm"):
        return program
    raise InputError("vLLM is not installed here. Run `pip install 'm3q[vllm]'`, or see the command with --print.")
