"""`m3q verify` and `m3q inspect`: their flags and their output."""

from itertools import groupby
from types import SimpleNamespace
from typing import Annotated

from m3q import api
from m3q.cli import options
from m3q.cli.summary import experts_line
from m3q.cli.terminal import FAILED, Outcome, Terminal, conclude
from m3q.configs.units import size_text

_LINES_SHOWN = 40
_checks = options.group("Checks")


def verify(
    checkpoint: options.Checkpoint = None,
    source: Annotated[
        str | None, _checks(metavar="SRC", help="Also compare decoded weights and side files with this checkpoint's.")
    ] = None,
    headers_only: Annotated[
        bool,
        _checks("--headers-only", help="Read no tensor, and download no shard. Values and checksums go unchecked."),
    ] = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Check that vLLM would serve a checkpoint as it was meant.

    It needs no GPU and no vLLM, and exits with 1 if the check fails.

    Example:
        m3q verify CKPT --source SRC
    """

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


def inspect(
    checkpoint: options.Checkpoint = None, as_json: options.JsonFlag = False, debug: options.DebugFlag = False
) -> None:
    """Show what a checkpoint holds, from its headers alone.

    That is its family, layout, bytes by role and widths by layer.

    Example:
        m3q inspect CKPT
    """

    def work(terminal: Terminal) -> Outcome:
        found = api.inspect(options.given_or_latest(checkpoint, terminal))
        return Outcome(found, "\n".join([found["checkpoint"], *_lines(SimpleNamespace(**found))]))

    conclude(work, as_json=as_json, debug=debug)


def _lines(found: SimpleNamespace) -> list[str]:
    lines = [
        f"  Family   {found.family}",
        f"  Layout   {found.layout} names; {found.quant_method or 'no quantization_config'}",
        experts_line(vars(found)),
        f"  Size     {size_text(found.total_bytes)} in {found.tensors:,} tensors",
        "",
        f"  {'Role':<19}{'Size':>10}{'Share':>8}  Stored as",
    ]
    for role, size in found.bytes_by_role.items():
        formats = ", ".join(found.formats_by_role.get(role, []))
        lines.append(f"  {role:<19}{size_text(size):>10}{size / found.total_bytes:>8.1%}  {formats}".rstrip())
    lines += ["", f"  {'Layers':<9}{'Dense bits':<12}{'Expert bits':<13}Share of expert weights at each width"]
    for row, alike in groupby(found.layers, key=lambda layer: SimpleNamespace(**found.layers[layer])):
        first, *rest = alike
        span, dense = f"{first}-{rest[-1]}" if rest else str(first), ", ".join(map(str, row.dense_bits))
        mean = f"{row.expert_bits:.3f}" if row.expert_bits else "none"
        shares = "  ".join(f"{bits}: {share:.0%}" for bits, share in row.widths.items())
        lines.append(f"  {span:<9}{dense:<12}{mean:<13}{shares}".rstrip())
    if found.problem_count:
        lines += ["", f"{found.problem_count:,} weights are missing, unknown or misshapen. `m3q verify` names them."]
    return lines
