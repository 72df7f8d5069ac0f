"""A command's `--help`, as plain text: what it does, examples, and its flags in groups.

A flag's group is its `rich_help_panel`. A paragraph of the docstring that begins with "Example" holds commands.
"""

import inspect
import re
from typing import Any

from m3q.cli.terminal import Command

_ARGUMENTS, _GENERAL = "Arguments", "General"  # the last group is for flags that name none
_WIDEST_TERM = 28
_DESCRIBED_DEFAULT = re.compile(r"\[default: \((.*)\)\]")


class CommandWithHelp(Command):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        for paragraph in inspect.cleandoc(self.help or "").split("\n\n"):
            formatter.write_paragraph()
            if paragraph.startswith("Example"):  # not wrapped, so that it can be pasted
                title, _, commands = paragraph.partition(":")
                formatter.write(f"{title}:\n" + "".join(f"  {line.strip()}\n" for line in commands.strip().split("\n")))
            else:
                formatter.write_text(paragraph)

        groups: dict[str, list[tuple[str, str]]] = {_ARGUMENTS: []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                term, meaning = record
                name = (getattr(parameter, "rich_help_panel", None) or _GENERAL) if term[0] == "-" else _ARGUMENTS
                term = str(parameter.metavar) if name == _ARGUMENTS else term
                groups.setdefault(name, []).append((term, _DESCRIBED_DEFAULT.sub(r"[default: \1]", meaning)))
        for name in sorted(groups, key=lambda name: name == _GENERAL):
            with formatter.section(name):
                formatter.write_dl(groups[name], col_max=_WIDEST_TERM)
