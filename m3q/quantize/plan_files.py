"""The files of `m3q plan`: the measurement that it reads, and the plan and the plot that it writes."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from m3q.checkpoint.ownership import require_outside
from m3q.checkpoint.source import Source
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import AUTO, Plan
from m3q.configs.plan_file import MAX_PLAN_BYTES
from m3q.configs.progress import Progress
from m3q.configs.stored import replacing
from m3q.configs.units import cache_home
from m3q.errors import InputError
from m3q.models.sizes import Build
from m3q.plotting import figure_of, svg_of
from m3q.quantize.allocate import solve
from m3q.quantize.budget import Problem

_CURVE_BITS = (1.5, 1.75, 2.0, 2.25, 2.5, 2.75, 3.0, 3.25, 3.5, 3.75, 4.0, 4.5, 5.0, 6.0)


def find_measurement(given: Path | None, source: Source, problem: Problem, progress: Progress) -> Measurement | None:
    """Load the measurement that is given, or else the checkpoint's own, or that of the source's newest output here."""
    path = given or (source.folder if (source.folder / MEASUREMENT_FILE).is_file() else _newest_output(source, problem))
    if not path:
        return None
    measurement, architecture = (
        Measurement.load(path / MEASUREMENT_FILE if path.is_dir() else path),
        problem.model.architecture,
    )
    experts = {len(costs.tokens) for costs in measurement.layers.values()}
    if tuple(sorted(measurement.layers)) != architecture.moe_layers or experts != {architecture.experts}:
        raise InputError(f"{path} has other layers or experts than this model. Give the model's own --measurement.")
    if (measurement.format, measurement.bit_widths) != (problem.format, problem.bit_widths):
        fault = f"The measurement in {path} is for another format or other bit widths than {problem.format}'s"
        if given:
            raise InputError(f"{fault}. Drop --measurement, or give the --format that it was made with.")
        progress.say(f"{fault}, so it is not used.")
        return None
    progress.say(f"Solving with the measurement in {path}.")
    if (measured := measurement.made_from.get("group_size", problem.group_size)) != problem.group_size:
        progress.say(f"warning: It is for groups of {measured}, so its widths suit {problem.group_size} less well.")
    return measurement


def _newest_output(source: Source, problem: Problem) -> Path | None:
    for path in sorted(Path().glob(f"*/{MEASUREMENT_FILE}"), key=lambda path: -path.stat().st_mtime_ns):
        if (manifest := Manifest.of(path.parent)) and manifest.group_size == problem.group_size:
            made_from = *map(manifest.source.get, ("name", "revision", "adapter")), manifest.expert_format
            if made_from == (source.name, source.revision, None, problem.format):
                return path.parent
    return None


def loss_curve(problem: Problem, costs: Mapping[int, LayerCosts]) -> list[dict[str, Any]]:
    """The size and predicted loss at each of some means within the format's range, with the problem's dense widths."""
    points, bit_widths = [], problem.bit_widths
    for bits in _CURVE_BITS:
        if bit_widths[0] <= bits <= bit_widths[-1]:
            plan = problem.plan_with(solve(costs, bits, problem.mix, None, bit_widths, is_exact=False))
            points.append(Build.planned(problem.model, plan).sizes | {"loss": problem.loss(plan)})
    return points


def curve_svg(curve: Sequence[Mapping[str, Any]], size: int, loss: float) -> bytes:
    figure, (panel,) = figure_of(1, height=4)
    panel.semilogy([point["total_bytes"] / 1e9 for point in curve], [point["loss"] for point in curve], marker=".")
    panel.plot(size / 1e9, loss, "o", markersize=9, label="This plan")
    panel.set(xlabel="Size, GB", ylabel="Predicted KL before tuning, nats a token")
    panel.legend()
    return svg_of(figure)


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
    """Whether the path is free, or holds a file that `plan` wrote and nobody has changed."""
    if not path.exists():
        return not path.is_symlink()
    is_a_checkpoints = path.name == PLAN_FILE and path.with_name(MANIFEST_FILE).exists()
    return (
        path.is_file()
        and not is_a_checkpoints
        and path.stat().st_size <= MAX_PLAN_BYTES
        and _receipt(path.read_bytes()).exists()
    )


def write_own(path: Path, content: bytes) -> None:
    """Write a file that a later `plan` may replace. The receipt comes first, so that a kill leaves no stranger."""
    with suppress(OSError):  # without it, a later `plan` merely refuses
        receipt = _receipt(content)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    with replacing(path) as file:
        file.write(content)


def _receipt(content: bytes) -> Path:
    return cache_home() / "plans" / hashlib.sha256(content).hexdigest()


def open_plan(problem: Problem, chosen: Plan) -> dict[str, Any]:
    """Keep the budget and the user's pins, and leave the other bit widths for `quantize` to measure."""
    left_open = {
        **problem.limits,
        "mix": problem.mix,
        "dense_bits": AUTO if problem.has_auto_dense_bits else problem.budget.dense_bits or problem.file.dense_bits,
        "pins": problem.file.written_pins,
        "layers": problem.file.written_layers,
    }
    return chosen.to_json() | left_open
