"""One model's marks on one task, sample by sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from m3q.eval.questions import Answers, Question


@dataclass(frozen=True)
class Metric:
    score: float
    items: list[Any]  # one for each sample
    aggregate: Callable[[list[Any]], float] = fmean
    higher_is_better: bool = True

    @classmethod
    def share(cls, marks: Sequence[bool]) -> "Metric":
        return cls(fmean(marks), list(map(float, marks)))

    @property
    def is_share(self) -> bool:
        """Whether each sample is right or wrong, and the score is how many are right."""
        is_binary = all(isinstance(item, int | float) and item in (0, 1) for item in self.items)
        return is_binary and abs(fmean(self.items) - self.score) < 1e-9


class Case(NamedTuple):
    """A sample, as the report shows it."""

    question: str
    target: str
    reply: str


@dataclass(frozen=True)
class Graded:
    metrics: dict[str, Metric]  # the task's main one first
    cases: list[Case]
    unfinished: int | None = None  # None if nothing is generated
    log: list[dict[str, Any]] = field(default_factory=list)
    is_member: bool = False  # of a group that has a score of its own
    prompting: dict[str, Any] = field(default_factory=dict)  # how many shots, and whether as a chat


class Suite(Protocol):
    """What one name in --tasks stands for."""

    @property
    def questions(self) -> Sequence[Question]: ...

    @property
    def metric_names(self) -> Sequence[str]: ...

    def grade(self, answers: Answers) -> dict[str, Graded]: ...
