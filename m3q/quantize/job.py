"""A `quantize` recipe made definite: the tuning job, and where the widths come from."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import torch

from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import Plan
from m3q.configs.progress import Progress
from m3q.configs.recipe import DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, Recipe
from m3q.quantize.solve import even_costs, solve
from m3q.tuning.job import TuningJob


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    tuning: TuningJob
    given_plan: Plan | None
    settings: dict[str, Any]  # everything that decides the output's bytes; work is resumed only if these match

    @property
    def measured_windows(self) -> torch.Tensor:
        return self.tuning.measured_windows(for_widths=not self.given_plan)

    def plan(self, costs: dict[int, LayerCosts] | None = None) -> Plan:
        """With no costs, the widths are spread evenly, which also predicts the size of any other solution."""
        if self.given_plan:
            return self.given_plan
        architecture = self.tuning.architecture
        costs = costs or even_costs(architecture.moe_layers, architecture.experts)
        widths = solve(costs, self.settings["bits"], self.recipe.mix)
        return Plan(self.settings["group_size"], self.settings["dense_bits"], widths)


def prepare(source: Source, recipe: Recipe, work: WorkFolder, progress: Progress) -> Job:
    tuning, plan = TuningJob.prepare(source, recipe, work, progress, engine=recipe.engine), None
    if recipe.plan:
        plan = Plan.load(recipe.plan, tuning.architecture.moe_layers, tuning.architecture.experts)
        recipe.require_agreement(plan)
    settings = {
        "source": source.fingerprint(),
        "bits": plan.expert_bits if plan else recipe.bits,
        "dense_bits": plan.dense_bits if plan else recipe.dense_bits or DEFAULT_DENSE_BITS,
        "group_size": plan.group_size if plan else recipe.group_size or DEFAULT_GROUP_SIZE,
        "mix": recipe.mix.value,
        "plan": plan and hashlib.sha256(json.dumps(plan.to_json()).encode()).hexdigest(),
        **tuning.settings,
    }
    return Job(recipe, tuning, plan, settings)
