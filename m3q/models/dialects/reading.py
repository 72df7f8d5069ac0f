"""What every dialect's reader provides."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from m3q.errors import InputError
from m3q.models.served import ServedModule
from m3q.models.survey import Method


class Rule(NamedTuple):
    """One per-module entry of a config."""

    text: str
    quantizes: bool
    matches: Callable[[str], bool] | None = None  # None for an entry that is a module's name


class Reading(Protocol):
    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        """What the server would build for each member, given the members' names in the checkpoint."""

    def rules(self) -> Iterable[Rule]: ...


def agreed(module: ServedModule, answers: Iterable[Method]) -> list[Method]:
    """The one method of a fused module, for each of its members."""
    first, *others = dict.fromkeys(answers)
    if others:
        raise InputError(
            f"config.json gives one part of {module.prefix} as {first} and another as {others[0]}, and vLLM builds "
            "them as one module. Run `m3q convert --target vllm-native`."
        )
    return [first] * len(module.members)
