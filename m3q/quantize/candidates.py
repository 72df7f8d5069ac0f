"""One budget solved in each format of the experts, with losses that can be compared."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from m3q.checkpoint.source import Source
from m3q.configs.budget import Budget, Mix
from m3q.configs.manifest import MEASUREMENT_FILE
from m3q.configs.measurement import Measurement
from m3q.configs.plan import DEFAULT_FORMAT, FORMAT_KEY, Plan
from m3q.configs.progress import Progress
from m3q.errors import InputError
from m3q.formats.table import format_named, plugin_formats
from m3q.models.roles import Kind
from m3q.models.sizes import Build
from m3q.quantize.budget import Problem, expert_formats, format_taking
from m3q.quantize.plan_files import find_measurement


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    measured_format: str | None  # the one in which the problem's measurement was made

    @property
    def is_measured(self) -> bool:
        """Whether it was measured in its own format."""
        return self.measured_format == self.problem.format

    @cached_property
    def plan(self) -> Plan:
        return self.problem.plan()

    @cached_property
    def build(self) -> Build:
        return Build.planned(self.problem.model, self.plan)

    @cached_property
    def fits(self) -> bool:
        return self.problem.fits(self.build)

    @cached_property
    def loss(self) -> float:
        """The predicted KL or, with no measurement, the typical squared error of all the weights that a token meets."""
        if (predicted := self.problem.loss(self.plan)) is not None:
            return predicted
        architecture = self.problem.model.architecture
        errors = typical_errors(self.problem.format, self.problem.group_size)
        mean = sum(share * errors.get(bits, 1) for bits, share in self.plan.bit_width_shares().items())
        total = mean * architecture.expert_weights * self.problem.model.experts_per_token / architecture.experts
        for role, scheme in self.build.others.items():
            if role.kind is not Kind.EMBEDDING and (estimates := scheme.format.estimates(scheme)):
                total += estimates.squared_error * math.prod(architecture.other_shapes[role])
        return total


def typical_errors(key: str, group_size: int) -> dict[float, float]:
    """A format's relative squared error at each bit width that an expert may have. Empty if it tells none."""
    format, bit_widths = format_named(key), expert_formats()[key]
    estimates = {bits: format.estimates(format.scheme(bits, group_size)) for bits in bit_widths}
    return {bits: each.squared_error for bits, each in estimates.items() if each}


def open_problems(config: Mapping[str, Any], budget: Budget, usual: str | None) -> tuple[list[Problem], dict[str, str]]:
    """The budget in each format that it leaves open, `usual` first, and why any other format cannot take it."""
    if budget.bits and budget.mix is not Mix.LAYER and (taking := format_taking(budget.bits)) != DEFAULT_FORMAT:
        usual = taking or usual
    first = Problem.of(config, budget if budget.plan or budget.format is not None else replace(budget, format=usual))
    # A plan file's bit widths are its format's, and --mix layer is for stock vLLM.
    if budget.format or budget.plan or budget.mix is Mix.LAYER:
        return [first], {}
    problems, refusals = [first], {}
    for key in _comparable_formats(first)[1:]:
        try:
            problems.append(Problem.of(config, replace(budget, format=key)))
        except InputError as error:
            refusals[key] = str(error)
    return problems, refusals


def _comparable_formats(problem: Problem) -> list[str]:
    """The problem's own, and those whose losses can be held against its."""
    known = [key for key in plugin_formats() if typical_errors(key, problem.group_size)]
    return list(dict.fromkeys([problem.format, *(known if problem.format in known else ())]))


def measured_candidates(
    problems: Sequence[Problem], given: Path | None, source: Source, progress: Progress
) -> list[Candidate]:
    """Give each problem the measurement of its own format, or else one that is carried over from another."""
    measurements, candidates = _find_measurements(problems[0], given, source, progress), []
    for problem in problems:
        measurement = measurements.get(problem.format) or next(iter(measurements.values()), None)
        measured_format = measurement.format if measurement else None
        if measurement and measured_format != problem.format:
            progress.say(f"Estimating the costs of {problem.format} from those of {measured_format}.")
            measurement = carried_over(measurement, problem.format, problem.group_size)
        candidates.append(Candidate(replace(problem, measurement=measurement), measured_format))
    return candidates


def _find_measurements(
    problem: Problem, given: Path | None, source: Source, progress: Progress
) -> dict[str, Measurement]:
    keys = _comparable_formats(problem)
    if named := given or (source.folder if (source.folder / MEASUREMENT_FILE).is_file() else None):
        key = Measurement.load(named / MEASUREMENT_FILE if named.is_dir() else named).format
        keys = [key if key in keys else problem.format]  # `find_measurement` says what is wrong with any other
    problems = {key: replace(problem, budget=replace(problem.budget, format=key)) for key in keys}
    return {key: found for key, each in problems.items() if (found := find_measurement(given, source, each, progress))}


def carried_over(measurement: Measurement, key: str, group_size: int) -> Measurement:
    """Estimate the experts' costs in another format.

    A cost is a matrix's sensitivity times its rounding error, and the sensitivity does not depend on the format.
    """
    measured, wanted = (typical_errors(each, group_size) for each in (measurement.format, key))

    discount = format_named(key).gate_up_discount / format_named(measurement.format).gate_up_discount

    def carry(rows: list[list[float]], factor: float = 1) -> list[list[float]]:
        sensitivities = factor * np.median(np.array(rows) / list(measured.values()), axis=1)
        return np.outer(sensitivities, list(wanted.values())).tolist()

    layers = {
        layer: replace(costs, gate_up=carry(costs.gate_up, discount), down=carry(costs.down))
        for layer, costs in measurement.layers.items()
    }
    made_from = {**measurement.made_from, FORMAT_KEY: key}
    return replace(measurement, made_from=made_from, layers=layers, bit_widths=tuple(wanted))


def least_loss(candidates: Sequence[Candidate]) -> Candidate:
    """The best of those that fit. If none does, the first."""
    return min((each for each in candidates if each.fits), key=lambda each: each.loss, default=candidates[0])
