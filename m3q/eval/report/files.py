"""The report's folder: sample logs, the page, and last the JSON, which marks it as finished."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from m3q.configs.manifest import WORK_FOLDER
from m3q.configs.stored import StoredFormat, replacing
from m3q.errors import InputError
from m3q.eval.report.content import Scored
from m3q.eval.report.page import render_page

REPORT_FORMAT = StoredFormat("m3q-report", 1)
REPORT_FILE, PAGE_FILE, _LOGS = "m3q-report.json", "m3q-report.html", "m3q-samples"


def require_no_strangers(folder: Path) -> None:
    if (folder / "config.json").exists() or any((folder / WORK_FOLDER).glob("*.json")):
        raise InputError(f"{folder} holds a checkpoint, or an unfinished one. Choose another -o for the report.")
    if (folder / REPORT_FILE).exists():
        REPORT_FORMAT.read(folder / REPORT_FILE)


def write_report(folder: Path, report: Mapping[str, Any], scored: Sequence[Scored]) -> None:
    """`scored` has the candidates, and then any reference."""
    count, page = len(report["checkpoints"]), render_page(report, [each.subject.survey for each in scored])
    (folder / REPORT_FILE).unlink(missing_ok=True)
    shutil.rmtree(folder / _LOGS, ignore_errors=True)
    for number, each in enumerate(scored):
        role = "reference" if number == count else f"candidate-{number + 1}" if number else "candidate"
        for task, graded in each.graded.items():
            if graded.log:
                with replacing(folder / _LOGS / role / f"samples_{re.sub(r'[^-A-Za-z0-9_]', '_', task)}.jsonl") as file:
                    file.writelines(_log_line(row) for row in graded.log)
    with replacing(folder / PAGE_FILE) as file:
        file.write(page.encode(errors="replace"))
    REPORT_FORMAT.write(folder / REPORT_FILE, report)


def _log_line(row: Mapping[str, Any]) -> bytes:
    """As `lm_eval --log_samples` has it."""
    arguments = {
        f"gen_args_{request}": {f"arg_{place}": value for place, value in enumerate(values)}
        for request, values in enumerate(row.get("arguments", ()))
    }
    return json.dumps({**row, "arguments": arguments, "target": str(row["target"])}, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
