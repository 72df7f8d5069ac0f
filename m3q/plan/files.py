"""The files that `plan` writes. It replaces one only if it wrote those very bytes, and so never a user's edit."""

import hashlib
from contextlib import suppress
from pathlib import Path

from m3q.checkpoint.source import Source
from m3q.checkpoint.work import require_outside
from m3q.configs.manifest import MANIFEST_FILE, PLAN_FILE
from m3q.configs.paths import cache_home
from m3q.configs.plan import PLAN_FORMAT, Plan
from m3q.configs.plan_file import MAX_PLAN_BYTES
from m3q.errors import InputError
from m3q.sizing.problem import Problem


def require_writable(output: Path | None, plot: Path | None, source: Source) -> None:
    if plot and plot.suffix.lower() != ".svg":
        raise InputError(f"--plot writes SVG, and is {plot}. End the name in .svg.")
    if output and plot and output.resolve() == plot.resolve():
        raise InputError(f"-o and --plot are both {plot}. Give each its own name.")
    for path in filter(None, (output, plot)):
        require_outside(path, source.folder)
        if not is_replaceable(path):
            raise InputError(
                f"{path} is there already, and m3q plan did not write it or it has been edited since. "
                "Name another file, or delete this one."
            )


def is_replaceable(path: Path) -> bool:
    if not path.exists():
        return not path.is_symlink()
    is_a_checkpoints = path.name == PLAN_FILE and path.with_name(MANIFEST_FILE).exists()
    return path.is_file() and not is_a_checkpoints and path.stat().st_size <= MAX_PLAN_BYTES and _receipt(path).exists()


def remember(path: Path) -> None:
    """Note that `plan` wrote this file. If the cache cannot be written, the file is only safer."""
    with suppress(OSError):
        receipt = _receipt(path)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(path: Path) -> Path:
    return cache_home() / "plans" / hashlib.sha256(path.read_bytes()).hexdigest()


def save_open_plan(path: Path, problem: Problem, chosen: Plan) -> None:
    """Write the budget and the user's pins, and leave the other widths for `quantize` to measure."""
    left_open = {
        "bits": problem.bits,
        "mix": problem.mix,
        "dense_bits": problem.budget.dense_bits or problem.file.dense_bits,
        "pins": problem.file.written_pins,
        "layers": problem.file.written_layers,
    }
    PLAN_FORMAT.write(path, chosen.to_json() | left_open)
