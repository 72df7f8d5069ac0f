"""Predicted loss against size, from a saved measurement."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import Plan
from m3q.configs.stored import replacing
from m3q.errors import InputError
from m3q.plotting import figure_of, svg_of
from m3q.sizing.build import Build
from m3q.sizing.problem import Problem
from m3q.sizing.solve import predicted_loss, solve

_BITS = (2.0, 2.25, 2.5, 2.75, 3.0, 3.25, 3.5, 3.75, 4.0, 4.5, 5.0, 6.0)


def find_measurement(source_name: str, folder: Path) -> Path | None:
    """The checkpoint's own, or that of the newest output of this source in the current folder."""
    if (folder / MEASUREMENT_FILE).is_file():
        return folder / MEASUREMENT_FILE
    for path in sorted(Path().glob(f"*/{MEASUREMENT_FILE}"), key=lambda path: -path.stat().st_mtime_ns):
        if (
            path.with_name(MANIFEST_FILE).exists()
            and Manifest.load(path.with_name(MANIFEST_FILE)).source.get("name") == source_name
        ):
            return path
    return None


def load_costs(path: Path, problem: Problem) -> Mapping[int, LayerCosts]:
    costs, architecture = (
        Measurement.load(path / MEASUREMENT_FILE if path.is_dir() else path).layers,
        problem.model.architecture,
    )
    if tuple(sorted(costs)) != architecture.moe_layers or any(
        len(c.tokens) != architecture.experts for c in costs.values()
    ):
        raise InputError(f"{path} has other layers or experts than this model. Give the model's own --measurement.")
    return costs


def loss_curve(problem: Problem, costs: Mapping[int, LayerCosts]) -> list[dict[str, Any]]:
    points = []
    for bits in _BITS:
        plan = Plan(problem.group_size, problem.dense_bits, solve(costs, bits, problem.budget.mix, is_exact=False))
        size = Build.planned(problem.model, plan).total_bytes
        points.append(
            {"expert_bits": plan.expert_bits, "total_bytes": size, "loss": predicted_loss(costs, plan.layers)}
        )
    return points


def save_plot(path: Path, curve: Sequence[Mapping[str, Any]], size: int, loss: float) -> None:
    figure, (panel,) = figure_of(1, height=4)
    panel.semilogy([point["total_bytes"] / 1e9 for point in curve], [point["loss"] for point in curve], marker=".")
    panel.plot(size / 1e9, loss, "o", markersize=9, label="This plan")
    panel.set(xlabel="Size, GB", ylabel="Predicted KL before tuning, nats a token")
    panel.legend()
    with replacing(path) as file:
        file.write(svg_of(figure))
