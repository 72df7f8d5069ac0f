"""The error that users are meant to read."""


class InputError(Exception):
    """Refused input. The message names the thing, the cause and the way out; the exit status is 2."""
