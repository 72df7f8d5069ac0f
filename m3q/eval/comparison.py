"""A candidate's marks beside the reference's, as the report has them, and the gate on the difference."""

from collections.abc import Collection, Iterator
from typing import Any

from m3q.errors import InputError
from m3q.eval.statistics import Interval, flip_interval, resampled_interval, share_interval
from m3q.eval.tasks.graded import Graded, Metric

_FLIPS_SHOWN = 25  # each way
_ENOUGH_TO_RESAMPLE = 30
_NARROW = 0.01  # of the reference's score: a loss that nobody would mind


def compare(candidate: Graded, reference: Graded | None, main_metric: str | None) -> dict[str, Any]:
    """docs/eval.md describes each field."""
    theirs = reference.metrics if reference else {}
    metrics = {key: _paired(each, theirs.get(key)) for key, each in candidate.metrics.items()}
    main = next((key for key in metrics if _is_named(key, main_metric)), next(iter(metrics)))
    result = {"metric": main, **metrics[main], "metrics": metrics, **candidate.prompting}
    if candidate.unfinished is not None:
        result["unfinished"] = {"candidate": candidate.unfinished, "reference": reference and reference.unfinished}
    return result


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
    if result.get("verdict") == "unclear":
        yield f"{task}: a sample of {count:,} is too small to tell whether anything was lost."
    if max_drop is not None and result["interval"] and _drops(result)[0] <= max_drop < _drops(result)[1]:
        yield f"{task}: the interval has --max-drop inside it, so on other samples the gate might go the other way."
    if most := max(number or 0 for number in result.get("unfinished", {"": 0}).values()):
        yield f"{task}: up to {most:,} of {count:,} replies were unfinished. --max-tokens gives them more room."


def gate_failure(task: str, result: dict[str, Any], max_drop: float, given_metric: str | None) -> str | None:
    """Every right-or-wrong score counts, unless one is named: gsm8k's first is low for any chat model, sound or not."""
    judged = {result["metric"]: result}
    if "lost" in result and not _is_named(result["metric"], given_metric):
        judged |= {name: each for name, each in result["metrics"].items() if "lost" in each}
    for name, each in judged.items():
        if (drop := -each["delta"] if each["higher_is_better"] else each["delta"]) > max_drop + 1e-12:
            return f"{task} dropped by {drop:.4g} in {name}, and --max-drop is {max_drop:g}."
    return None


def require_metric(metric: str, known: Collection[str]) -> None:
    if not any(_is_named(key, metric) for key in known):
        raise InputError(f"--metric is {metric}, and these tasks have: {'; '.join(known)}. Give one of them.")


def _is_named(key: str, given: str | None) -> bool:
    """In full, or by its metric, its filter or its first word."""
    return given in (key, *key.split(","), key.split()[0])
