"""The report of an evaluation: what `--json` prints, and what every other form is made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from m3q.configs.evaluation import KL, Backend, Evaluation
from m3q.configs.manifest import library_versions
from m3q.eval.comparison import compare, flipped_cases, gate_failure, remarks
from m3q.eval.subjects import Subject
from m3q.eval.tasks.graded import Graded
from m3q.formats.table import INPUT_SUFFIXES

_SETTINGS = (
    "tasks",
    "limit",
    "num_fewshot",
    "chat",
    "max_tokens",
    "metric",
    "seq_len",
    "context",
    "max_drop",
    "max_kl",
)


@dataclass
class Scored:
    subject: Subject
    backend: dict[str, Any] | None = None
    graded: dict[str, Graded] = field(default_factory=dict)
    kl: dict[str, Any] | None = None


def report_of(
    candidates: Sequence[Scored], reference: Scored | None, evaluation: Evaluation, notes: Sequence[str]
) -> dict[str, Any]:
    """docs/eval.md describes each field."""
    entries, notes, failures, data = [], list(notes), list[str](), evaluation.data
    for each in candidates:
        entries.append(entry := _entry(each, reference, evaluation))
        label = f"{each.subject.name}, " if candidates[1:] else ""
        # A group is judged as a whole: among its many tasks, some would fail by chance.
        for name in (name for name, graded in each.graded.items() if not graded.is_member or name in evaluation.tasks):
            notes += remarks(label + name, entry["results"][name], evaluation.max_drop)
            if evaluation.max_drop is not None:
                failure = gate_failure(label + name, entry["results"][name], evaluation.max_drop, evaluation.metric)
                failures += filter(None, [failure])
        if each.kl and evaluation.kl_bound is not None and each.kl["mean"] > evaluation.kl_bound:
            failures.append(f"{label}{KL} is {each.kl['mean']:.4g}, over the bound of {evaluation.kl_bound:g}.")
        if _ignores_activation_rounding(each):
            notes.append(f"{each.subject.name} rounds activations when served. Only --backend vllm or api sees that.")
    return {
        "ok": not failures,
        "failures": failures,
        "checkpoint": entries[0]["name"],
        "results": entries[0]["results"],
        "checkpoints": entries,
        "reference": reference and _about(reference),
        "notes": notes,
        "settings": {key: getattr(evaluation, key) for key in _SETTINGS} | {"data": data and data.resolve().name},
        "versions": library_versions("lm-eval"),
    }


def _about(scored: Scored) -> dict[str, Any]:
    source, survey = scored.subject.source, scored.subject.survey
    about = {"name": source.name, "revision": source.revision, "fingerprint": scored.subject.fingerprint}
    return about | {"total_bytes": survey.total_bytes, "expert_bits": survey.expert_bits, "backend": scored.backend}


def _entry(candidate: Scored, reference: Scored | None, evaluation: Evaluation) -> dict[str, Any]:
    results, flips = {}, {}
    for name, graded in candidate.graded.items():
        results[name] = compare(graded, reference.graded[name] if reference else None, evaluation.metric)
        if reference and (cases := list(flipped_cases(graded, reference.graded[name], results[name]["metric"]))):
            flips[name] = cases
    return _about(candidate) | {"results": results | ({KL: candidate.kl} if candidate.kl else {}), "flipped": flips}


def _ignores_activation_rounding(scored: Scored) -> bool:
    is_in_torch = scored.kl or (scored.backend or {}).get("backend") is Backend.TORCH
    return bool(is_in_torch) and any(INPUT_SUFFIXES & w.activation_scales.keys() for w in scored.subject.survey.experts)
