"""The tables of scores, for the terminal, the page and a checkpoint's model card."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from m3q.configs.card import SCORE_COLUMNS
from m3q.configs.evaluation import KL
from m3q.configs.units import size_text
from m3q.eval.names import distinct_names


class Row(NamedTuple):
    task: str
    metric: str
    samples: str = ""
    reference: str = ""
    candidate: str = ""
    difference: str = ""
    interval: str = ""
    flips: str = ""


HEADINGS = Row(*SCORE_COLUMNS[:-2])


def rows_of(results: Mapping[str, Any]) -> list[Row]:
    return [row for task, result in results.items() for row in (_kl_rows if task == KL else _task_rows)(task, result)]


def comparison_table(report: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """The headings, and a row for each checkpoint with its KL and each task's main score. Empty for one checkpoint."""
    if len(entries := report["checkpoints"]) < 2:
        return []
    asked = [PurePath(task).stem for task in report["settings"]["tasks"]]
    rows = []
    for name, entry in zip(checkpoint_names(entries), entries, strict=True):
        row = {"Checkpoint": name, "Format": format_of(entry), "Size": size_text(entry["total_bytes"])}
        row["Stored bits"] = f"{entry['stored_bits']:.2f}"
        if kl := entry["results"].get(KL):
            row |= {"Mean KL": f"{kl['mean']:.3g}", "95% interval": _kl_interval(kl)}
            row["Assistant KL"] = f"{kl['assistant']['mean']:.3g}" if "assistant" in kl else ""
            row["Top-1"] = f"{kl['top1_agreement']:.2%}"
        scores = ((task, result) for task, result in entry["results"].items() if task in asked and task != KL)
        rows.append(row | {task: _number(result["candidate"]) for task, result in scores})
    return [tuple(rows[0]), *(tuple(row.values()) for row in rows)]


def checkpoint_names(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    return distinct_names([entry["name"] for entry in entries])


def format_of(entry: Mapping[str, Any]) -> str:
    """The experts' format, with whatever else sets the checkpoint apart from others in that format."""
    reference, parts = entry["reference"], [entry["format"] + " by m3q" * entry["rounded_by_m3q"]]
    if reference and entry["experts"] < reference["experts"]:
        parts.append(f"{entry['experts']} of {reference['experts']} experts")
    return ", ".join(parts + ["FP8 cache"] * (KL in entry["with_fp8_cache"]))


def prompting_of(entry: Mapping[str, Any], task: str, quote: Callable[[str], str] = str) -> str:
    """What a reader needs to compare a checkpoint's score with another's. `quote` is for the name of a text."""
    result = entry["results"][task]
    parts = [f"{result['shots']}-shot"] if "shots" in result else []
    parts += ["chat"] * result.get("chat", False) + ([quote(result["text"])] if task == KL else [])
    parts += [f"temperature {result['temperature']:g}, seed {result['seed']}"] if "temperature" in result else []
    parts += ["FP8 cache"] * (task in entry["with_fp8_cache"])
    parts += ["without the FP8 cache"] * (task in entry["without_fp8_cache"]) + ["void comparison"] * ("void" in result)
    return ", ".join(parts)


def public_name(model: Mapping[str, Any], quote: Callable[[str], str] = str) -> str:
    """A hub id, or a folder's name with no path, and then any adapter's."""
    name = quote(model["name"] if model["revision"] else PurePath(model["name"]).name)
    return f"{name} with the adapter {quote(PurePath(model['adapter']).name)}" if model["adapter"] else name


def _number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.3f}" if abs(value) < 1e5 else f"{value:{sign}.3g}"


def _task_rows(task: str, result: Mapping[str, Any]) -> Iterator[Row]:
    for name in dict.fromkeys([result["metric"], *result["metrics"]]):
        each = result["metrics"][name]
        scores = _number(each["reference"]), _number(each["candidate"]), _number(each["delta"], "+")
        ends, sign = (each["candidate_interval"], "") if each["delta"] is None else (each["interval"], "+")
        interval = " to ".join(_number(end, sign) for end in ends or ())
        flips = f"{each['lost']} / {each['gained']}" if "lost" in each else ""
        yield Row(task, name, f"{each['samples']:,}", *scores, interval, flips)
    if counts := result.get("unfinished"):
        reference = "" if counts["reference"] is None else str(counts["reference"])
        yield Row(task, "unfinished replies", "", reference, str(counts["candidate"]))


def _kl_rows(task: str, result: Mapping[str, Any]) -> Iterator[Row]:
    """The reference's column has the noise floor, which is the reference's own distance from itself."""
    floor, samples = result["noise_floor"], f"{result['samples']} × {result['seq_len']:,}"
    if result["tokens"] != result["samples"] * result["seq_len"]:
        samples = f"{result['tokens']:,} tokens"
    means = f"{floor['mean']:.3g} (noise floor)", f"{result['mean']:.3g}"
    yield Row(task, "mean KL", samples, *means, "", _kl_interval(result))
    if exact := result.get("with_bf16_cache"):
        cost = f"{exact['mean']:.3g} without it", f"{result['mean'] - exact['mean']:+.3g}"
        yield Row(task, "KL that the FP8 cache adds", "", "", *cost)
    parts = {"assistant tokens": result.get("assistant")}
    for name, source in result.get("by_source", {}).items():
        parts |= {name: source, f"{name}, assistant tokens": source.get("assistant")}
    for name, part in parts.items():
        if part:
            yield Row(task, f"KL on {name}", f"{part['tokens']:,} tokens", "", f"{part['mean']:.3g}")
    yield Row(task, "99th percentile", "", f"{floor['p99']:.3g} (noise floor)", f"{result['p99']:.3g}")
    agreement = f"{floor['top1_agreement']:.2%} (noise floor)", f"{result['top1_agreement']:.2%}"
    yield Row(task, "top-1 agreement", "", *agreement)
    ours, theirs = (result["perplexity"][key] for key in ("candidate", "reference"))
    yield Row(task, "perplexity", "", _number(theirs), _number(ours), f"{ours / theirs - 1:+.1%}")


def _kl_interval(result: Mapping[str, Any]) -> str:
    return " to ".join(f"{end:.3g}" for end in result["interval"] or ())
