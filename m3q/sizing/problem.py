"""A budget made definite for one model: the most bits that it allows, and the plan that spends them best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from m3q.configs.budget import DEFAULT_CONTEXT, DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, SERVING_FIELDS, Budget, Mix
from m3q.configs.gpus import Gpus
from m3q.configs.measurement import LayerCosts
from m3q.configs.plan import Plan
from m3q.configs.plan_file import PlanFile
from m3q.configs.scheme import GROUP_SIZES, UNQUANTIZED, WIDTHS
from m3q.configs.serve import Cache
from m3q.errors import InputError
from m3q.models.planned import dense_schemes, extent_of
from m3q.models.roles import Kind
from m3q.sizing.build import Blueprint, Build
from m3q.sizing.hardware import named_gpus
from m3q.sizing.layout import Layout
from m3q.sizing.memory import Load, Share, fullest_share
from m3q.sizing.solve import even_costs, least_bits, solve

_STEP = 1000  # a derived ceiling is a whole number of thousandths of a bit


@dataclass(frozen=True)
class Problem:
    model: Blueprint
    budget: Budget
    file: PlanFile
    gpus: Gpus | None

    @classmethod
    def of(cls, config: Mapping[str, Any], budget: Budget) -> "Problem":
        model = Blueprint.of(config)
        if not model.architecture.moe_layers:
            raise InputError("config.json describes no layer with experts, so there is nothing to quantize.")
        file = PlanFile.load(budget.plan, extent_of(model.architecture)) if budget.plan else PlanFile()
        if file.serving and budget.gpus is None:
            serving = {name: getattr(file.serving, name) for name in SERVING_FIELDS}
            budget = replace(budget, bits=budget.bits or (None if budget.size else file.bits), **serving)
        problem = cls(model, budget, file, named_gpus(budget.gpus) if budget.gpus is not None else None)
        problem._require_consistent()
        problem._require_packable()
        return problem

    @property
    def group_size(self) -> int:
        return self.budget.group_size or self.file.group_size or DEFAULT_GROUP_SIZE

    @property
    def dense_bits(self) -> int:
        return self.budget.dense_bits or self.file.dense_bits or DEFAULT_DENSE_BITS

    @property
    def mix(self) -> Mix:
        return self.budget.mix or self.file.mix or Mix.EXPERT

    @cached_property
    def dense_pins(self) -> dict[tuple[str, int], int]:
        """--mix layer is for stock vLLM, which cannot fuse packed q, k and v with an unquantized indexer."""
        is_open = not (self.budget.dense_bits or self.file.dense_bits)
        return dict.fromkeys(self._beside_indexer if is_open else (), UNQUANTIZED) | self.file.dense_pins

    @property
    def notes(self) -> list[str]:
        widths = {self.dense_pins.get(key, self.dense_bits) for key in self._beside_indexer}
        if widths - {UNQUANTIZED}:
            return ["warning: With attention packed beside the indexer, even --mix layer needs m3q's vLLM plugin."]
        return ["Attention beside the indexer stays unquantized, so that vLLM needs no plugin."] * len(widths)

    @property
    def _beside_indexer(self) -> list[tuple[str, int]]:
        roles = self.model.architecture.layer_shapes if self.mix is Mix.LAYER else ()
        return [(Kind.ATTENTION.value, role.layer or 0) for role in roles if role.kind is Kind.INDEXER]

    @property
    def is_settled(self) -> bool:
        """Whether the plan file leaves no width to choose."""
        return len(self.file.pinned) == 2 * len(self.model.architecture.moe_layers) * self.model.architecture.experts

    @cached_property
    def least_bits(self) -> float:
        architecture = self.model.architecture
        return least_bits(architecture.moe_layers, architecture.experts, self.mix, self.file.pinned)

    @cached_property
    def bits(self) -> float:
        """The ceiling. If even the narrowest widths do not fit, it is their mean."""
        if self.is_settled:
            return self.least_bits
        if asked := self.budget.bits or (None if self.budget.size or self.gpus else self.file.bits):
            return asked
        return self.most_bits or self.least_bits

    @cached_property
    def most_bits(self) -> float | None:
        low, high = math.ceil(self.least_bits * _STEP), WIDTHS[-1] * _STEP
        if not self.fits(self.at(low / _STEP)):
            return None
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(self.at(middle / _STEP)) else (low, middle - 1)
        return low / _STEP

    @property
    def serving(self) -> dict[str, Any] | None:
        """The manifest's `serving`: the budget's GPUs and load, as JSON."""
        return {name: getattr(self.budget, name) for name in SERVING_FIELDS} if self.gpus else None

    @property
    def load(self) -> Load:
        context = self.budget.context or min(DEFAULT_CONTEXT, self.model.architecture.longest_context)
        return Load(context, self.budget.concurrency, self.budget.caches, self.budget.vision)

    def at(self, bits: float) -> Build:
        """With this mean in every layer."""
        build = Build.planned(self.model, Plan(self.group_size, self.dense_bits, {}, self.dense_pins))
        return replace(build, layer_bits=dict.fromkeys(self.model.architecture.moe_layers, bits))

    def layout(self, build: Build, has_plugin: bool = True) -> Layout:
        return Layout.choose(build, self.gpus.count if self.gpus else 1, has_plugin)

    def share(self, build: Build) -> Share | None:
        if not self.gpus or not self.gpus.each_bytes:
            return None
        return fullest_share(build, self.layout(build), self.load, self.budget.utilization * self.gpus.each_bytes)

    def fits(self, build: Build) -> bool:
        share = self.share(build)
        return (not share or share.spare_bytes >= 0) and (not self.budget.size or build.total_bytes <= self.budget.size)

    def plan(self, costs: Mapping[int, LayerCosts] | None = None) -> Plan:
        """With no costs, the widths are spread evenly, which also predicts the size of any other solution."""
        architecture, bits, step = self.model.architecture, self.bits, 0.005
        costs = costs or even_costs(architecture.moe_layers, architecture.experts)
        while True:
            widths = solve(costs, bits, self.mix, self.file.pinned)
            plan = Plan(self.group_size, self.dense_bits, widths, self.dense_pins)
            # In a pipeline, the stage with the widest layers can overflow though the mean fits.
            if (
                self.fits(Build.planned(self.model, plan))
                or bits <= self.least_bits
                or not self.fits(self.at(self.bits))
            ):
                return plan
            bits, step = max(bits - step, self.least_bits), 1.5 * step

    def _require_consistent(self) -> None:
        """A flag beside --plan must not be overruled in silence."""
        budget, file, longest = self.budget, self.file, self.model.architecture.longest_context
        for flag, asked, planned in (
            ("--dense-bits", budget.dense_bits, file.dense_bits),
            ("--group-size", budget.group_size, file.group_size),
            ("--mix", budget.mix, file.mix),
        ):
            if asked and planned and asked != planned:
                raise InputError(
                    f"{flag} is {asked}, but {budget.plan} says {planned}. Drop the flag, or edit the plan."
                )
        if not (self.is_settled or budget.bits or budget.size or self.gpus or file.bits):
            raise InputError(
                f'{budget.plan} leaves some widths open, and no budget is given. Add "bits" to it, or --bits. '
                "Or was it made for another model?"
            )
        if (ceiling := budget.bits or file.bits) and self.least_bits > ceiling + 1e-9:
            limit = f"--bits {ceiling}" if budget.bits else f'its "bits" of {ceiling}'
            raise InputError(f"{budget.plan} needs {self.least_bits:.3f} bits on average, over {limit}. Raise that.")
        if (budget.context or 0) > longest:
            raise InputError(f"--context is {budget.context:,}, and the model takes {longest:,} tokens at most.")
        if self.gpus and not self.gpus.has_fp8 and Cache.FP8 in budget.caches:
            raise InputError(f"{self.gpus.name} has no FP8. Use --cache bf16.")

    def _require_packable(self) -> None:
        architecture, plan = self.model.architecture, Plan(self.group_size, self.dense_bits, {}, self.dense_pins)
        shapes = {
            f"{role.kind} {role.part}": architecture.layer_shapes[role] for role in dense_schemes(architecture, plan)
        }
        shapes["expert gate"] = architecture.expert_width, architecture.hidden_size
        shapes["expert down"] = architecture.hidden_size, architecture.expert_width
        working = [
            size for size in GROUP_SIZES if all(not (rows % 32 or columns % size) for rows, columns in shapes.values())
        ]
        for name, (rows, columns) in shapes.items():
            if rows % 32 or columns % self.group_size:
                way_out = f"Use --group-size {working[-1]}." if working else "Both sides must be multiples of 32."
                raise InputError(
                    f"The {name} matrix is {rows} × {columns}, which does not pack in groups of {self.group_size}. "
                    + way_out
                )
