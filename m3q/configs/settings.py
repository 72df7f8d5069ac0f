"""Turn what a user gave, as flags or as keyword arguments, into one of the typed settings classes."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from m3q.configs.paths import user_path
from m3q.configs.units import parse_count, parse_size
from m3q.errors import InputError

# An annotation names the function that reads the setting from text.
Bytes = Annotated[int, parse_size]
Tokens = Annotated[int, parse_count]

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
    if get_origin(hint) is tuple:
        items = map(str, [value] if isinstance(value, str | int | Path) else value)
        return tuple(found for item in items for found in (parse(item, flag) if parse else [item]))
    if parse and isinstance(value, str):
        return parse(value, flag)
    if issubclass(hint, StrEnum):
        if value not in list(hint):
            raise InputError(f"{flag} is {value!r}. Use one of {', '.join(hint)}.")
        return hint(value)
    if hint in (Path, str) and isinstance(value, str | Path):
        return user_path(value) if hint is Path else str(value)
    if not isinstance(value, int | float if hint is float else hint):
        raise InputError(f"{flag} is {value!r}. Give a value of type {hint.__name__}.")
    return hint(value)
