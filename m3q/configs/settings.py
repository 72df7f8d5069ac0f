"""The base of the settings classes, which pydantic fills from flags or keyword arguments, and their field types."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from m3q.configs.units import parse_count, parse_size, user_path
from m3q.errors import InputError

# The way out, by pydantic's type of error, for a field that has no description to give it.
_ADVICE = {
    "greater_than_equal": "Give {ge} or more.",
    "enum": "Use one of {expected}.",
    "literal_error": "Use {expected}.",
}


class Settings:
    """Subclasses are pydantic dataclasses. However one is made, a bad value is refused by its flag's name."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_by_flag(cls: Any, given: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(given)
        except ValidationError as error:
            fault, known = error.errors()[0], cls.__pydantic_fields__
        if (name := fault["loc"][0]) not in known:
            raise InputError(f"There is no setting {name!r}. These exist: {', '.join(sorted(known))}.")
        advice = _ADVICE.get(fault["type"], "{msg}.").format(**fault.get("ctx", {}), msg=fault["msg"])
        if fault["type"] == "enum":
            advice = advice.replace("'", "").replace(" or ", ", ")
        raise InputError(f"{_flag(name)} is {fault['input']!r:.80}. {known[name].description or advice}")


Kind = TypeVar("Kind", bound=Settings)


def settings_of(kind: type[Kind], given: Mapping[str, Any]) -> Kind:
    """None leaves a setting at its default."""
    return kind(**{name: value for name, value in given.items() if value is not None})


def _flag(name: object) -> str:
    return f"--{name}".replace("_", "-")


def _from_text(parse: Callable[[str, str], Any]) -> BeforeValidator:
    return BeforeValidator(
        lambda value, info: parse(value, _flag(info.field_name)) if isinstance(value, str) else value
    )


def repeated(parse: Callable[[str, str], Iterable[Any]]) -> BeforeValidator:
    """For a flag that may be given several times, each time with any number of values."""

    def joined(value: Any, info: Any) -> list[Any]:
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [found for item in items for found in parse(str(item), _flag(info.field_name))]

    return BeforeValidator(joined)


def _split(text: str, flag: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into words ({error}). Check its quotes.") from error


Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path | int | float) else value)]
UserPath = Annotated[Path, AfterValidator(user_path)]
Bytes = Annotated[int, Field(ge=1), _from_text(parse_size)]
Tokens = Annotated[int, Field(ge=1), _from_text(parse_count)]
Words = Annotated[tuple[Text, ...], _from_text(_split)]
