"""A group's marks, from those of its tasks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from m3q.eval.tasks.graded import Graded, Metric


def pooled(members: Sequence[Graded], scores: Mapping[str, float]) -> Graded:
    """`scores` are lm-eval's own for the group. Where it gives none, all samples count alike."""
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
    alike = {k: v for k, v in members[0].prompting.items() if all(each.prompting[k] == v for each in members)}
    return Graded(metrics, cases=[], unfinished=sum(counts) if counts else None, prompting=alike)


def _by_task(parts: Sequence[Metric], labelled: list[tuple[int, Any]]) -> float:
    items = defaultdict(list)
    for number, item in labelled:
        items[number].append(item)
    return fmean(parts[number].aggregate(own) for number, own in items.items())
