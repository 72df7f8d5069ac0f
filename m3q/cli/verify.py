"""`m3q verify`: its flags and its verdict."""

from typing import Annotated

from typer import Option

from m3q import api
from m3q.cli import options
from m3q.cli.outcome import FAILED, Outcome, conclude
from m3q.cli.terminal import Terminal

_LINES_SHOWN = 40


def verify(
    checkpoint: options.Checkpoint = None,
    source: Annotated[
        str | None, Option(metavar="SRC", help="Also compare decoded weights and side files with this checkpoint's.")
    ] = None,
    headers_only: Annotated[
        bool, Option("--headers-only", help="Read no tensor, and download no shard. Values and checksums go unchecked.")
    ] = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Check that vLLM would serve a checkpoint as it was meant, with no GPU and no vLLM. Exits with 1 if not."""

    def work(terminal: Terminal) -> Outcome:
        name = options.given_or_latest(checkpoint, terminal)
        found = api.verify(name, source=source, headers_only=headers_only, progress=terminal)
        lines = [f"problem: {problem}" for problem in found["problems"][:_LINES_SHOWN]]
        if hidden := len(found["problems"][_LINES_SHOWN:]):
            lines.append(f"...and {hidden:,} more, which --json lists.")
        lines += [f"warning: {warning}" for warning in found["warnings"]]
        if not found["ok"]:
            lines.append(f"{name} failed. Do not serve it.")
        elif found["needs_plugin"]:
            lines.append(f"{name} passed. It needs m3q's vLLM plugin: {found['plugin_reason']}.")
        else:
            lines.append(f"{name} passed. vLLM serves it with no plugin.")
        return Outcome(found, "\n".join(lines), 0 if found["ok"] else FAILED)

    conclude(work, as_json=as_json, debug=debug)
