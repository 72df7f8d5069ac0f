"""The errors that users are meant to read."""

GO_ON = "Finished work is kept: run the same command to go on."


class InputError(Exception):
    """Refused input. The message names the thing, the cause and the way out; the exit status is 2."""


class OtherRuntimeError(InputError):
    """A sound checkpoint for another server than vLLM, given to a command that does not read it."""


class CheckError(Exception):
    """A result failed its own check, and was not published. The exit status is 1."""


class RunError(Exception):
    """Something outside the run stopped it, such as the network. Finished work is kept; the exit status is 1."""


def with_count(names: list[str]) -> str:
    return f"{names[0]} (and {len(names) - 1:,} more like it)" if names[1:] else names[0]
