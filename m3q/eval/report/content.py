"""Build the report that `--json` prints, and write its folder: sample logs, the plot, the page, and last the JSON."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from m3q.configs.budget import Cache
from m3q.configs.card import PLOT_FILE, PLOT_SIGNATURE
from m3q.configs.evaluation import KL, Evaluation
from m3q.configs.manifest import WORK_FOLDER, library_versions
from m3q.configs.stored import StoredFormat, replacing
from m3q.errors import InputError
from m3q.eval.comparison import compare, flipped_cases, gate_failure, remarks
from m3q.eval.models import EvalModel
from m3q.eval.report.page import kl_against_size, render_page
from m3q.eval.tasks.graded import Graded
from m3q.plotting import png_of

_SETTINGS = (
    "tasks",
    "limit",
    "num_fewshot",
    "chat",
    "max_tokens",
    "temperature",
    "seed",
    "cache",
    "metric",
    "seq_len",
    "context",
    "max_drop",
    "max_kl",
)
REPORT_FORMAT = StoredFormat("m3q-report", 1)
REPORT_FILE, PAGE_FILE, _LOGS = "m3q-report.json", "m3q-report.html", "m3q-samples"
_SIGNATURES = {PAGE_FILE: b"<title>m3q eval: ", PLOT_FILE: PLOT_SIGNATURE}
_ROLE = re.compile(r"(candidate|reference)(-\d+)?")


@dataclass
class Scored:
    """A model and its results so far."""

    model: EvalModel
    reference: "Scored | None" = None
    backend: dict[str, Any] | None = None
    graded: dict[str, Graded] = field(default_factory=dict)
    kl: dict[str, Any] | None = None


def report_of(candidates: Sequence[Scored], evaluation: Evaluation, notes: Sequence[str]) -> dict[str, Any]:
    """Compare each candidate with its reference, and apply the gates. docs/eval.md describes each field."""
    entries, notes, failures, data = [], list(notes), list[str](), evaluation.data
    for each in candidates:
        entries.append(entry := _entry(each, evaluation))
        label = f"{each.model.name}, " if candidates[1:] else ""
        # A group is judged as a whole: among its many tasks, some would fail by chance.
        for name in (name for name, graded in each.graded.items() if not graded.is_member or name in evaluation.tasks):
            notes += remarks(label + name, entry["results"][name], evaluation.max_drop)
            if evaluation.max_drop is not None:
                failure = gate_failure(label + name, entry["results"][name], evaluation.max_drop, evaluation.metric)
                failures += filter(None, [failure])
        if each.kl and evaluation.kl_bound is not None and each.kl["mean"] > evaluation.kl_bound:
            failures.append(f"{label}{KL} is {each.kl['mean']:.4g}, over the bound of {evaluation.kl_bound:g}.")
        if evaluation.reference_url and (adapter := entry["reference"]["adapter"]):
            notes.append(f"The server at --reference-url was taken to have the adapter {adapter} merged in.")
        if tasks := entry["without_fp8_cache"]:
            notes.append(f"{each.model.name} is meant to have an FP8 cache, and {', '.join(tasks)} ran without it.")
    return {
        "ok": not failures,
        "failures": failures,
        "checkpoint": entries[0]["name"],
        "results": entries[0]["results"],
        "checkpoints": entries,
        "reference": entries[0]["reference"],
        "notes": list(dict.fromkeys(notes)),
        "settings": {key: getattr(evaluation, key) for key in _SETTINGS} | {"data": data and data.resolve().name},
        "versions": library_versions("lm-eval"),
    }


def _about(scored: Scored) -> dict[str, Any]:
    source, index = scored.model.source, scored.model.index
    about: dict[str, Any] = {"name": source.name, "revision": source.revision, "fingerprint": scored.model.fingerprint}
    about |= {"adapter": source.adapter and str(source.adapter), "serving": scored.model.budgeted_caches}
    manifest = scored.model.manifest
    about |= {"format": scored.model.expert_format, "rounded_by_m3q": bool(manifest and manifest.is_rounded)}
    about |= {"experts": index.architecture.experts, "stored_bits": index.stored_bits}
    return about | {"total_bytes": index.total_bytes, "expert_bits": index.expert_bits, "backend": scored.backend}


def _entry(candidate: Scored, evaluation: Evaluation) -> dict[str, Any]:
    results, flips, reference = {}, {}, candidate.reference
    for name, graded in candidate.graded.items():
        results[name] = compare(graded, reference.graded[name] if reference else None, evaluation.metric)
        if evaluation.temperature and graded.unfinished is not None:
            results[name] |= {"temperature": evaluation.temperature, "seed": evaluation.seed}
        if reference and (cases := list(flipped_cases(graded, reference.graded[name], results[name]["metric"]))):
            flips[name] = cases
    results |= {KL: candidate.kl} if candidate.kl else {}
    model, backend = candidate.model, candidate.backend or {}
    lacks_fp8 = any(not backend.get(name, Cache.FP8).startswith(Cache.FP8) for name in model.fp8_caches)
    without_fp8 = list(candidate.graded) if lacks_fp8 else []
    if Cache.FP8 in model.budgeted_caches.values() and not model.fp8_caches:
        without_fp8 = list(results)
    return _about(candidate) | {
        "reference": reference and _about(reference),
        "results": results,
        "flipped": flips,
        "without_fp8_cache": without_fp8,
        "with_fp8_cache": [task for task in results if model.fp8_caches and task not in without_fp8],
    }


def require_no_strangers(folder: Path, tasks: Iterable[str]) -> None:
    """Refuse a folder in which a report on these tasks would replace something that m3q did not write."""
    if (folder / "config.json").exists() or any((folder / WORK_FOLDER).glob("*.json")):
        raise InputError(f"{folder} holds a checkpoint, or an unfinished one. Choose another -o for the report.")
    if (folder / REPORT_FILE).exists():
        REPORT_FORMAT.read(folder / REPORT_FILE)
    logs = [path for task in tasks for path in (folder / _LOGS).glob(f"*/{_log_name(task)}")]
    for path in [folder / PAGE_FILE, folder / PLOT_FILE, *(path for path in logs if _ROLE.fullmatch(path.parent.name))]:
        if path.exists() and not _is_own(path):
            raise InputError(f"m3q did not write {path}, and would replace it. Move it, or choose another -o.")


def write_report(folder: Path, report: Mapping[str, Any], candidates: Sequence[Scored]) -> None:
    """Replace any earlier report in the folder, and leave every other file there alone."""
    require_no_strangers(folder, report["results"])
    plot, stale = kl_against_size(report["checkpoints"]), [*_earlier_logs(folder), folder / PLOT_FILE]
    page = render_page(report, [each.model.index for each in candidates], plot)
    (folder / REPORT_FILE).unlink(missing_ok=True)
    for path in filter(_is_own, stale):
        path.unlink()
        if path.parent != folder:
            with suppress(OSError):  # unless it is empty
                path.parent.rmdir()
    references = {each.reference.model: each.reference for each in candidates if each.reference}
    for kind, models in (("candidate", candidates), ("reference", list(references.values()))):
        for role, each in zip(_roles(kind, len(models)), models, strict=True):
            for task, graded in each.graded.items():
                if graded.log:
                    with replacing(folder / _LOGS / role / _log_name(task)) as file:
                        file.writelines(_log_line(row) for row in graded.log)
    if plot:
        with replacing(folder / PLOT_FILE) as file:
            file.write(png_of(plot))
    with replacing(folder / PAGE_FILE) as file:
        file.write(page.encode(errors="replace"))
    REPORT_FORMAT.write(folder / REPORT_FILE, report)


def _earlier_logs(folder: Path) -> list[Path]:
    """Where the report that is in the folder would have its sample logs."""
    earlier = REPORT_FORMAT.read(folder / REPORT_FILE) if (folder / REPORT_FILE).exists() else {}
    count = len(earlier.get("checkpoints", ()))
    roles = _roles("candidate", count) + _roles("reference", count)
    return [folder / _LOGS / role / _log_name(task) for role in roles for task in earlier.get("results", ())]


def _is_own(path: Path) -> bool:
    """Whether a page, a plot or a sample log begins as m3q's do."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return _SIGNATURES[path.name] in start if path.name in _SIGNATURES else start.startswith(b'{"doc_id": 0, "doc": ')


def _roles(kind: str, count: int) -> list[str]:
    return [f"{kind}-{number + 1}" if number else kind for number in range(count)]


def _log_name(task: str) -> str:
    return f"samples_{re.sub(r'[^-A-Za-z0-9_]', '_', task)}.jsonl"


def _log_line(row: Mapping[str, Any]) -> bytes:
    """Format a sample as `lm_eval --log_samples` does."""
    arguments = {
        f"gen_args_{request}": {f"arg_{place}": value for place, value in enumerate(values)}
        for request, values in enumerate(row.get("arguments", ()))
    }
    return json.dumps({**row, "arguments": arguments, "target": str(row["target"])}, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
