"""`m3q chat`: its flags, and the conversation in the terminal."""

import re
import sys
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated, TextIO

from rich.console import Console
from typer import Option

from m3q import api
from m3q.cli import options
from m3q.cli.terminal import Outcome, Terminal, conclude
from m3q.configs.evaluation import ChatSettings
from m3q.configs.settings import settings_of
from m3q.errors import InputError

if TYPE_CHECKING:
    from m3q.eval.chat import ChatSession, Parts

_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_SAMPLING = "Sampling"
_conversation = options.group("Conversation")


def chat(
    checkpoint: options.Checkpoint = None,
    prompt: Annotated[str | None, _conversation(metavar="TEXT", help="Answer this, and end.")] = None,
    system: Annotated[str | None, _conversation(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[
        int | None,
        Option(help="For a reply.", show_default="4,096, and 16,384 more to reason", rich_help_panel=_SAMPLING),
    ] = None,
    temperature: Annotated[
        float | None, Option(help="0 is greedy.", show_default="the model's", rich_help_panel=_SAMPLING)
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="The same seed gives the same replies.", show_default="random", rich_help_panel=_SAMPLING),
    ] = None,
    device: options.Device = "auto",
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Talk to a checkpoint, with no server. Answers go to stdout, and reasoning to stderr.

    Example: m3q chat CKPT --prompt "Why is the sea salty?"
    """
    settings, stdout = options.flags_for(ChatSettings, locals()), sys.stdout

    def work(terminal: Terminal) -> Outcome | None:
        if as_json and prompt is None:
            raise InputError("--json prints one object, so it needs --prompt.")
        name, asked = options.given_or_latest(checkpoint, terminal), settings_of(ChatSettings, settings)
        if as_json and prompt is not None:
            return Outcome(api.chat(name, prompt=prompt, progress=terminal, **settings), "")
        from m3q.eval.chat import ChatSession

        session = ChatSession(name, asked, terminal)
        if prompt is None:
            _converse(session, stdout, terminal)
        else:
            _stream(session, prompt, stdout, terminal)
        return None

    conclude(work, as_json=as_json, debug=debug, runs_layers=True)


def _converse(session: "ChatSession", stdout: TextIO, terminal: Terminal) -> None:
    """Take each line of stdin as a turn. Only a person at a terminal goes on after a refusal or Ctrl-C."""
    if is_typed := sys.stdin.isatty():
        terminal.say("/clear forgets the conversation. Ctrl-C stops a reply, and Ctrl-D or /exit ends.")
    with suppress(EOFError):
        while (line := _next_line(stdout).strip()) not in ("/exit", "/quit"):
            try:
                if line == "/clear":
                    session.messages.clear()
                elif line:
                    _stream(session, line, stdout, terminal)
            except (InputError, KeyboardInterrupt) as error:
                if not is_typed or type(error) not in (InputError, KeyboardInterrupt):  # SIGTERM raises a subclass
                    raise
                terminal.say(str(error) or "Stopped. That turn is forgotten.")


def _next_line(stdout: TextIO) -> str:
    if not (sys.stdin.isatty() and stdout.isatty()):
        return input("> " * sys.stdin.isatty())
    with suppress(ImportError):  # without it a terminal has no arrow keys, and cuts a pasted line at 4 KB
        import readline  # noqa: F401
    with redirect_stdout(stdout):
        return input("> ")


def _stream(session: "ChatSession", message: str, stdout: TextIO, terminal: Terminal) -> None:
    aside, is_reasoning = Console(file=sys.stderr), False

    def show(new: "Parts") -> None:
        nonlocal is_reasoning
        if new.reasoning:
            heading = "" if is_reasoning else "Reasoning: "
            aside.out(heading + _inert(new.reasoning), style="dim", end="", highlight=False)
            is_reasoning = True
        if new.answer:
            if is_reasoning:
                aside.out("\n")
            is_reasoning = False
            print(_inert(new.answer), end="", file=stdout, flush=True)

    try:
        result = session.reply(message, show)
    finally:
        if is_reasoning:
            aside.out("")
        print(file=stdout, flush=True)
    if not result["finished"]:
        terminal.say(f"The reply was cut off after {result['tokens']:,} tokens, by --max-tokens or a full context.")


def _inert(text: str) -> str:
    """Escape control characters, so that a model cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
