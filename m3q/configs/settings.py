"""Turn what a user gave, as flags or as keyword arguments, into one of the typed settings classes."""

import shlex
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from m3q.configs.units import parse_count, parse_size, user_path
from m3q.errors import InputError


def _split(text: str, flag: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into words ({error}). Check its quotes.") from error


# An annotation names the function that reads the setting from text.
Bytes = Annotated[int, parse_size]
Tokens = Annotated[int, parse_count]
Words = Annotated[tuple[str, ...], _split]

Settings = TypeVar("Settings")


def settings_of(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    """None leaves a setting at its default."""
    hints = get_type_hints(kind, include_extras=True)
    if unknown := sorted(given.keys() - hints.keys()):
        raise InputError(f"There is no setting {unknown[0]!r}. These exist: {', '.join(sorted(hints))}.")
    values = {name: value for name, value in given.items() if value is not None}
    return kind(**{name: _read(value, hints[name], f"--{name.replace('_', '-')}") for name, value in values.items()})


def _read(value: Any, hint: Any, flag: str) -> Any:
    if NoneType in get_args(hint):
        hint = get_args(hint)[0]
    hint, parse = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
    if parse is _split and not isinstance(value, str):
        return tuple(map(str, value))
    if get_origin(hint) is tuple:
        items = map(str, [value] if isinstance(value, str | int | Path) else value)
        return tuple(found for item in items for found in (parse(item, flag) if parse else [item]))
    if parse and isinstance(value, str):
        return parse(value, flag)
    if issubclass(hint, StrEnum):
        if value not in list(hint):
            raise InputError(f"{flag} is {value!r}. Use one of {', '.join(hint)}.")
        return hint(value)
    if hint in (Path, str) and isinstance(value, str | Path | int):
        return user_path(str(value)) if hint is Path else str(value)
    is_whole = hint is int and isinstance(value, float) and value.is_integer()
    if not is_whole and not isinstance(value, int | float if hint is float else hint):
        raise InputError(f"{flag} is {value!r}. Give a value of type {hint.__name__}.")
    return hint(value)
