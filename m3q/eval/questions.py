"""What tasks ask of a model, in token ids, so that every model and back end gets the very same."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    max_tokens: int
    stops: tuple[str, ...] = ()
    opens_reasoning: bool = False  # it ends in the opening tag
    messages: tuple[tuple[str, str], ...] = ()  # the roles and texts that the template was applied to
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) + self.max_tokens


@dataclass(frozen=True)
class Continuation:
    tokens: tuple[int, ...]
    scored: int  # how many of the last tokens

    @property
    def length(self) -> int:
        return len(self.tokens) + 1


class Reply(NamedTuple):
    text: str  # as it came, with any reasoning, and perhaps past a stop string
    hit_limit: bool


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


Question = Prompt | Continuation
Answer = Reply | Likelihood
Answers = Mapping[Question, Answer]
