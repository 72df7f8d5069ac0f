"""Compare a candidate's scores with the reference's: differences, 95% intervals, and the gate."""

import math
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import scipy  # its `stats` is imported on first use, which takes over a second

from m3q.errors import InputError
from m3q.eval.tasks.graded import Graded, Metric

_FLIPS_SHOWN = 25  # each way
_ENOUGH_TO_RESAMPLE = 30
_NARROW = 0.01  # of the reference's score: a loss that nobody would mind
_Z = 1.959964
_RESAMPLED_ITEMS = 500_000  # in all, since an aggregate such as BLEU is slow
_FEWEST_RESAMPLES, _MOST_RESAMPLES = 100, 1000

Interval = tuple[float, float]


def compare(candidate: Graded, reference: Graded | None, main_metric: str | None) -> dict[str, Any]:
    """The task's entry in the report. docs/eval.md describes each field."""
    theirs = reference.metrics if reference else {}
    metrics = {key: _paired(each, theirs.get(key)) for key, each in candidate.metrics.items()}
    if void := reference and void_reason(reference):
        metrics = {key: each | {"verdict": "unclear"} for key, each in metrics.items()}
    main = next((key for key in metrics if _is_named(key, main_metric)), next(iter(metrics)))
    result = {"metric": main, **metrics[main], "metrics": metrics, **candidate.prompting}
    if void:
        result["void"] = void
    if candidate.unfinished is not None:
        result["unfinished"] = {"candidate": candidate.unfinished, "reference": reference and reference.unfinished}
    return result


def void_reason(reference: Graded) -> str | None:
    """Why no loss could show against this reference, or None if one could."""
    count = max((len(metric.items) for metric in reference.metrics.values()), default=0)
    if reference.unanswered > count / 2:
        answered = max(count - reference.unanswered, 0)
        return f"the reference gave a finished answer in only {answered:,} of {count:,} replies"
    if all(metric.higher_is_better and metric.score == 0 for metric in reference.metrics.values()):
        return "the reference scored 0"
    return None


def flipped_cases(candidate: Graded, reference: Graded, metric: str) -> Iterator[dict[str, Any]]:
    ours, theirs = candidate.metrics[metric], reference.metrics[metric]
    if ours.is_share and theirs.is_share and len(candidate.cases) == len(ours.items):
        for change, mark in (("lost", 0), ("gained", 1)):
            numbers = [n for n, (a, b) in enumerate(zip(ours.items, theirs.items, strict=True)) if mark == a != b]
            for number in numbers[:_FLIPS_SHOWN]:
                case = candidate.cases[number]._asdict()
                yield {"sample": number, "change": change, **case, "reference_reply": reference.cases[number].reply}


def _interval(metric: Metric) -> Interval | None:
    return share_interval(sum(metric.items), len(metric.items)) if metric.is_share else resampled_interval(metric)


def _paired(ours: Metric, theirs: Metric | None) -> dict[str, Any]:
    count = len(ours.items)
    result: dict[str, Any] = {"candidate": ours.score, "reference": None, "delta": None, "interval": None}
    result |= {"candidate_interval": _interval(ours), "higher_is_better": ours.higher_is_better, "samples": count}
    if not theirs:
        return result
    if is_share := ours.is_share and theirs.is_share:
        changes = [a - b for a, b in zip(ours.items, theirs.items, strict=True)]
        result |= {"gained": changes.count(1), "lost": changes.count(-1)}
        interval: Interval | None = flip_interval(changes.count(1), changes.count(-1), count)
    else:
        interval = resampled_interval(ours, less=theirs)
    result |= {"reference": theirs.score, "reference_interval": _interval(theirs)}
    result |= {"delta": ours.score - theirs.score, "interval": interval}
    verdict = "unclear"
    if interval and (is_share or count >= _ENOUGH_TO_RESAMPLE):
        least, most = _drops(result)
        findings = {"worse": least > 0, "better": most < 0, "same": most <= _NARROW * abs(theirs.score)}
        verdict = next((finding for finding, holds in findings.items() if holds), verdict)
    return result | {"verdict": verdict}


def _drops(result: dict[str, Any]) -> Interval:
    """The least and the most that may have been lost."""
    low, high = result["interval"]
    return (-high, -low) if result["higher_is_better"] else (low, high)


def remarks(task: str, result: dict[str, Any], max_drop: float | None) -> Iterator[str]:
    count = result["samples"]
    if "void" in result:
        yield f"{task}: the comparison is void, since {result['void']}."
    elif result.get("verdict") == "unclear":
        yield f"{task}: a sample of {count:,} is too small to tell whether anything was lost."
    if max_drop is not None and result["interval"] and _drops(result)[0] <= max_drop < _drops(result)[1]:
        yield f"{task}: the interval has --max-drop inside it, so on other samples the gate might go the other way."
    if most := max(number or 0 for number in result.get("unfinished", {"": 0}).values()):
        yield f"{task}: up to {most:,} of {count:,} replies were unfinished. --max-tokens gives them more room."


def gate_failure(task: str, result: dict[str, Any], max_drop: float, given_metric: str | None) -> str | None:
    """Why the task fails `--max-drop`, or None.

    Every right-or-wrong score counts, unless one is named: gsm8k's first is low for any chat model, sound or not.
    """
    if "void" in result:
        return (
            f"{task} cannot be judged, since {result['void']}. Read its sample log, and check its server, "
            "--max-tokens and --limit."
        )
    judged = {result["metric"]: result}
    if "lost" in result and not _is_named(result["metric"], given_metric):
        judged |= {name: each for name, each in result["metrics"].items() if "lost" in each}
    for name, each in judged.items():
        if each["delta"] is None or math.isnan(each["delta"]):
            return f"{task} cannot be judged, since a model has no {name}. Choose another score with --metric."
        if (drop := -each["delta"] if each["higher_is_better"] else each["delta"]) > max_drop + 1e-12:
            return f"{task} dropped by {drop:.4g} in {name}, and --max-drop is {max_drop:g}."
    return None


def require_metric(metric: str, known: Collection[str]) -> None:
    if not any(_is_named(key, metric) for key in known):
        raise InputError(f"--metric is {metric}, and these tasks have: {'; '.join(known)}. Give one of them.")


def _is_named(key: str, given: str | None) -> bool:
    """Whether `--metric` names the score: in full, or by its metric, its filter or its first word."""
    return given in (key, *key.split(","), key.split()[0])


def share_interval(right: float, count: int) -> Interval:
    """Wilson's interval for a share. scipy's differs from stored reports in the last digit."""
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def flip_interval(gained: int, lost: int, count: int) -> Interval:
    """Bonett and Price's interval for paired shares. Unlike the plain one, it is not empty when nothing flipped."""
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(up - down - half, -1.0), min(up - down + half, 1.0)


def resampled_interval(metric: Metric, less: Metric | None = None) -> Interval | None:
    """A bootstrap interval for a score, or for its excess over another. None if it cannot be resampled."""
    count = len(metric.items)
    if count < 2:
        return None

    def value(picks: Any) -> float:
        first, *rest = (each.aggregate([each.items[pick] for pick in picks]) for each in (metric, less) if each)
        return first - sum(rest)

    rounds = min(max(_RESAMPLED_ITEMS // count, _FEWEST_RESAMPLES), _MOST_RESAMPLES)
    options = {"vectorized": False, "batch": 1, "method": "percentile", "rng": np.random.default_rng(0)}
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd resamples, hundreds of times over
            shift = metric.score - (less.score if less else 0) - value(range(count))
            found = scipy.stats.bootstrap([np.arange(count)], value, n_resamples=rounds, **options)
    except Exception:  # a task's aggregate is a program, and may insist on each sample once, or on both classes
        return None
    low, high = (float(end + shift) for end in found.confidence_interval)
    return (low, high) if math.isfinite(high - low) else None
