"""`m3q serve`: its flags. It then becomes `vllm serve`, so that signals and the exit status are vLLM's own."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from m3q.cli import options
from m3q.cli.outcome import Outcome, conclude
from m3q.cli.terminal import Terminal
from m3q.configs.paths import user_path
from m3q.configs.serve import Cache
from m3q.errors import InputError


def serve(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[CKPT] [-- VLLM ARGUMENTS]", help="A folder or hub id. vLLM's arguments override m3q's."),
    ] = None,
    only_print: Annotated[bool, Option("--print", help="Show the command, and start nothing.")] = False,
    gpus: Annotated[int | None, Option(min=1, help="How many GPUs to use.", show_default="all")] = None,
    cache: Annotated[Cache, Option(help="For the KV and indexer caches. auto is fp8 if memory is short.")] = Cache.AUTO,
    bits: Annotated[float | None, Option(help="Round an unquantized or FP8 checkpoint on load, to this mean.")] = None,
    plan: Annotated[Path | None, Option(help="The same, with the widths of this plan file.")] = None,
    dense_bits: Annotated[int | None, Option(help="With --bits: as in quantize.")] = None,
    group_size: Annotated[int | None, Option(help="With --bits: as in quantize.")] = None,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Start `vllm serve` with the right settings for a checkpoint. It listens on 127.0.0.1 unless given --host."""

    def work(terminal: Terminal) -> Outcome:
        passed = list(words or ())
        name = options.given_or_latest(passed.pop(0) if passed and not passed[0].startswith("-") else None, terminal)
        program = None if only_print else _vllm_program()
        from m3q.loaders.command import serve_command
        from m3q.sizing.hardware import visible_gpus

        asked = {"bits": bits, "plan": plan and str(user_path(plan).resolve()), "dense_bits": dense_bits}
        rounding = {key: value for key, value in (asked | {"group_size": group_size}).items() if value is not None}
        command, notes = serve_command(name, visible_gpus(gpus), cache, rounding, passed)
        for note in notes:
            terminal.say(note)
        if program:
            terminal.say(shlex.join(command))
            os.execv(program, command)
        return Outcome({"command": command, "notes": notes}, shlex.join(command))

    conclude(work, as_json=as_json, debug=debug)


def _vllm_program() -> str:
    """The one beside this Python comes first, since only that one has the plugin."""
    if program := shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm"):
        return program
    raise InputError("vLLM is not installed here. Run `pip install 'm3q[vllm]'`, or see the command with --print.")
