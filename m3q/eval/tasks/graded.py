"""One model's scores on a task or a group of tasks, sample by sample."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from m3q.eval.conversation import Answers, Question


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
    unanswered: int = 0  # samples whose reply is blank, or was cut off before its answer
    is_member: bool = False  # of a group that has a score of its own
    prompting: dict[str, Any] = field(default_factory=dict)  # how many shots, and whether as a chat


class Suite(Protocol):
    """What one name in --tasks stands for."""

    @property
    def questions(self) -> Sequence[Question]: ...

    @property
    def metric_names(self) -> Sequence[str]: ...

    def grade(self, answers: Answers) -> dict[str, Graded]: ...


def pooled(members: Sequence[Graded], scores: Mapping[str, float]) -> Graded:
    """Pool the tasks of a group. `scores` are lm-eval's own for it; where it gives none, all samples count alike."""
    shared = [key for key in members[0].metrics if all(key in member.metrics for member in members)]
    metrics = {}
    for key in scores or shared:
        if parts := [member.metrics[key] for member in members if key in member.metrics]:
            items = [item for part in parts for item in part.items]
            metrics[key] = replace(parts[0], score=parts[0].aggregate(items), items=items)
            if key in scores and not math.isclose(scores[key], metrics[key].score):  # then each task counts alike
                labelled = [(number, item) for number, part in enumerate(parts) for item in part.items]
                metrics[key] = replace(parts[0], score=scores[key], items=labelled, aggregate=partial(_by_task, parts))
    counts = [member.unfinished for member in members if member.unfinished is not None]
    unanswered = sum(member.unanswered for member in members)
    alike = {k: v for k, v in members[0].prompting.items() if all(each.prompting[k] == v for each in members)}
    return Graded(metrics, cases=[], unfinished=sum(counts) if counts else None, unanswered=unanswered, prompting=alike)


def _by_task(parts: Sequence[Metric], labelled: list[tuple[int, Any]]) -> float:
    items = defaultdict(list)
    for number, item in labelled:
        items[number].append(item)
    return fmean(parts[number].aggregate(own) for number, own in items.items())
