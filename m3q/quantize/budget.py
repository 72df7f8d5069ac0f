"""A budget made definite for one model: the most bits that it allows, and the plan that spends them best."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from m3q.configs.budget import (
    DEFAULT_CONTEXT,
    DEFAULT_DENSE_BITS,
    DEFAULT_GROUP_SIZE,
    Budget,
    Mix,
    ServingBudget,
)
from m3q.configs.gpus import GIB, RESERVED_BYTES, Gpus
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import (
    AUTO,
    DEFAULT_FORMAT,
    FUSED_GROUPS,
    UNQUANTIZED,
    DenseKey,
    LayerWidths,
    Plan,
    choices_text,
)
from m3q.configs.plan_file import PlanFile
from m3q.configs.recipe import Engine, Recipe
from m3q.configs.units import parse_size, size_text
from m3q.errors import InputError
from m3q.formats.base import Format
from m3q.formats.table import format_named, plugin_formats
from m3q.models.draft import Draft
from m3q.models.memory import GpuMemory, Layout, Load, fullest_share, is_auto, named_gpus, stage_shares
from m3q.models.roles import Kind
from m3q.models.sizes import Blueprint, Build, dense_key, extent_of
from m3q.quantize.allocate import Pins, bits_at_prices, even_costs, layer_ranges, least_bits, predicted_loss, solve
from m3q.quantize.dense_widths import CostTable, Ladder, Widths, cost_table, floor
from m3q.quantize.packable import require_packable

_STEP = 1000  # a derived ceiling is a whole number of thousandths of a bit


@dataclass(frozen=True)
class Problem:
    """A model, and the limits on it from the flags and from any plan file."""

    model: Blueprint
    budget: Budget
    file: PlanFile
    gpus: Gpus | None
    measurement: Measurement | None = None
    draft: Draft | None = None
    defaults_to_auto: bool = True  # for `dense_bits`. A run that 0.1.0 began keeps that release's default.

    @classmethod
    def of(cls, config: Mapping[str, Any], budget: Budget) -> "Problem":
        model = Blueprint.of(config)
        if not model.architecture.moe_layers:
            raise InputError("config.json describes no layer with experts, so there is nothing to quantize.")
        formats = expert_formats()
        if (key := DEFAULT_FORMAT if budget.format is None else budget.format) not in formats:
            raise InputError(f"--format is {key!r:.40}. Use {choices_text(formats)}.")
        file = PlanFile.load(budget.plan, extent_of(model.architecture), formats, key) if budget.plan else PlanFile()
        least, *_, most = formats[budget.format or file.format or key] * 2
        if budget.bits is not None and not least <= budget.bits <= most:
            other = f", or --format {taking}" if (taking := format_taking(budget.bits)) else ""
            raise InputError(f"--bits is {budget.bits}. Give a number from {least} to {most}{other}.")
        has_limit = file.size or (file.serving and file.serving.gpus)
        if has_limit and budget.gpus is None and not budget.size:  # other GPUs would get their own ceiling
            budget = replace(budget, bits=budget.bits or file.bits)
        if file.size or file.serving:
            serving = file.serving.given if file.serving else {}
            budget = replace(budget, size=budget.size or file.size, **serving | budget.given)
        budget.require_gpus_for_load()
        gpus = None if budget.gpus is None else named_gpus(budget.gpus)
        if gpus and is_auto(budget.gpus or ""):  # it would mean other GPUs on another machine
            budget = replace(budget, gpus=gpus.spelled_out)
        problem = cls(model, budget, file, gpus)
        problem._require_consistent()
        require_packable(model.architecture, problem._plan({}, problem.fixed_pins))
        return problem

    def with_draft(self, folder: Path) -> "Problem":
        """Count the draft model of the checkpoint in this folder, if the budget asks for it."""
        if not self.budget.draft:
            return self
        problem = replace(self, draft=Draft.beside(folder, self.model.architecture, "drop --draft"))
        if problem.layout(problem.at(problem.least_bits)).pipeline > 1:
            raise InputError(
                f"On {self.gpus} this model needs a pipeline, in which vLLM cannot run the draft model. "
                "Drop --draft, or take 1, 2, 4 or 8 GPUs."
            )
        return problem

    @property
    def format(self) -> str:
        """The key of the experts' format. Dense matrices are always integers."""
        return self.budget.format or self.file.format or DEFAULT_FORMAT

    @property
    def bit_widths(self) -> tuple[float, ...]:
        """Those that an expert may have."""
        return _bit_widths(format_named(self.format))

    @property
    def group_size(self) -> int:
        return self.budget.group_size or self.file.group_size or DEFAULT_GROUP_SIZE

    @property
    def _asked_dense_bits(self) -> int | str | None:
        return self.budget.dense_bits or self.file.dense_bits

    @property
    def dense_bits(self) -> int:
        """The bit width of the dense matrices that `dense_pins` does not have."""
        return asked if isinstance(asked := self._asked_dense_bits, int) else DEFAULT_DENSE_BITS

    @cached_property
    def has_auto_dense_bits(self) -> bool:
        """Whether the solver chooses the widths of dense matrices, the head and the embedding."""
        if self._asked_dense_bits:
            return self._asked_dense_bits == AUTO
        return self.defaults_to_auto and self._asked_bits is None and self._needs_plugin_anyway

    @property
    def mix(self) -> Mix:
        return self.budget.mix or self.file.mix or Mix.EXPERT

    @cached_property
    def dense_pins(self) -> Widths:
        """The bit widths of dense matrices that need not be `dense_bits`, and of a quantized head or embedding."""
        default = self._plan({}, {})
        return self.fixed_pins | {key: bits for key, bits in self._solved.items() if bits != default.dense_bits_of(key)}

    @cached_property
    def fixed_pins(self) -> Widths:
        """Those of `dense_pins` that the solver does not choose."""
        left = [] if isinstance(self._asked_dense_bits, int) else self._unpackable
        left += [] if self._asked_dense_bits or self.has_auto_dense_bits else self._beside_indexer
        return dict.fromkeys(left, UNQUANTIZED) | self.file.dense_pins

    @cached_property
    def _open_keys(self) -> list[DenseKey]:
        shapes = self.model.architecture.other_shapes if self.has_auto_dense_bits else {}
        keys = (key for role, shape in shapes.items() if (key := dense_key(role)) and not shape[1] % self.group_size)
        return [key for key in dict.fromkeys(keys) if key not in self.fixed_pins]

    @cached_property
    def _dense_costs(self) -> CostTable:
        return cost_table(self.measurement.dense if self.measurement else (), self.model.architecture)

    @property
    def _is_dense_measured(self) -> bool:
        return all(key in self._dense_costs for key in self._open_keys)

    @cached_property
    def _solved(self) -> Widths:
        """The widths that `--dense-bits auto` chooses. The experts then get all that is left."""
        if not (keys := self._open_keys):
            return {}
        ladder = Ladder.typical(keys)
        if self.measurement and self._is_dense_measured:
            experts = partial(
                bits_at_prices,
                self.measurement.layers,
                mix=self.mix,
                pinned=self.file.pinned,
                bit_widths=self.bit_widths,
            )
            ladder = Ladder.measured(keys, self._dense_costs, self.model.architecture, self.group_size, experts)

        def fits(widths: Widths, bits: float) -> bool:
            may_pass_source = self._asked_bits is not None or bits <= self.least_bits
            if self._asked_bits is None:  # `most_bits` takes whole thousandths
                bits = math.ceil(min(bits, self._layer_ranges[1].mean()) * _STEP) / _STEP
            build = self._at(bits, self.fixed_pins | widths)
            return self.fits(build) and (may_pass_source or build.total_bytes < self.source_bytes)

        return ladder.climb(fits, self.least_bits, self._asked_bits, keeps_floors=not self._asked_dense_bits)

    @property
    def _unpackable(self) -> list[DenseKey]:
        """Dense MLPs that make no whole groups, as GLM-4.5-Air's first layer does with its 10,944 columns."""
        shapes = self.model.architecture.layer_shapes.items()
        return [
            (group, role.layer)
            for role, shape in shapes
            if role.kind is Kind.DENSE_MLP and shape[1] % self.group_size
            for group in FUSED_GROUPS[role.kind]
        ]

    @property
    def needs_plugin(self) -> bool:
        return self.has_auto_dense_bits or self._needs_plugin_anyway

    @property
    def _needs_plugin_anyway(self) -> bool:
        """Whether it does with no `--dense-bits auto`."""
        fused = (key for key in self._beside_indexer if key[0] == FUSED_GROUPS[Kind.ATTENTION][0])
        bit_widths = {self.file.dense_pins.get(key, self._asked_dense_bits or UNQUANTIZED) for key in fused}
        bit_widths |= {bits for (_, layer), bits in self.file.dense_pins.items() if layer is None}
        return not self._has_stock_experts or bool(bit_widths - {UNQUANTIZED})

    @property
    def packs_tables(self) -> bool:
        """Whether the head or the embedding may be quantized."""
        pinned = (bits for (_, layer), bits in self.file.dense_pins.items() if layer is None)
        return self.has_auto_dense_bits or any(bits != UNQUANTIZED for bits in pinned)

    @property
    def _has_stock_experts(self) -> bool:
        """Whether stock vLLM can serve the experts, after `convert`."""
        schemes = [format_named(self.format).scheme(bits, self.group_size) for bits in self.bit_widths]
        return self.mix is Mix.LAYER and all(scheme.format.stock_scheme(scheme) for scheme in schemes)

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.mix is Mix.LAYER and not self._has_stock_experts:
            notes.append(f"warning: Stock vLLM cannot read {self.format}, so even --mix layer needs m3q's vLLM plugin.")
        elif self.mix is Mix.LAYER and self.packs_tables:
            notes.append("warning: With a packed head or embedding, even --mix layer needs m3q's vLLM plugin.")
        elif self._beside_indexer and self.needs_plugin:
            notes.append("warning: With attention packed beside the indexer, even --mix layer needs m3q's vLLM plugin.")
        elif self._beside_indexer:
            notes.append("Attention beside the indexer stays unquantized, so that vLLM needs no plugin.")
        if self.source_fits:
            notes.append(f"The source fits {self.gpus} as it is, so `m3q serve` can run it with nothing lost.")
        if self.gpus and (self._usable_bytes or 0) > (self.gpus.each_bytes or math.inf) - RESERVED_BYTES:
            notes.append(
                f"warning: --utilization {self.budget.utilization} counts on the {RESERVED_BYTES / GIB:g} GiB of each "
                "GPU that CUDA and vLLM's own margin take, so the cache may be smaller than planned."
            )
        if any(bits < floor(key) for key, bits in self._solved.items()):
            notes.append(
                "warning: This budget fits only with dense matrices under 4 bits or a head under 6, which loses much. "
                "Raise it if you can."
            )
        return notes + ([self.dense_note] if self.dense_note else [])

    @property
    def dense_note(self) -> str | None:
        """The last of `notes`: what `--dense-bits auto` chose, and whether it only assumed that."""
        if not self._open_keys:
            return None
        widths = self.at(self.bits).dense_widths.items()
        means = ", ".join(f"{kind.replace('_', ' ').replace('mlp', 'MLP')} {bits:.3g}" for kind, bits in widths)
        if self._is_dense_measured:
            return f"--dense-bits auto chose these mean widths: {means}."
        return f"With no measurement of the dense matrices, --dense-bits auto assumes typical widths: {means}."

    @property
    def source_bytes(self) -> int:
        return self.model.source_bytes or Build.source(self.model).total_bytes

    @property
    def source_fits(self) -> bool:
        """Whether the GPUs are the only limit, and hold the source unquantized."""
        source = Build.source(self.model)
        is_only_limit = self.gpus and not (self.budget.bits or self.budget.size or self.is_settled)
        # Planning from an output, the config is not the source's.
        return bool(is_only_limit) and source.total_bytes >= 0.99 * self.source_bytes and self.fits(source)

    @property
    def _beside_indexer(self) -> list[DenseKey]:
        """The attention that stock vLLM needs unquantized: it cannot fuse packed q, k and v with a plain indexer."""
        roles = self.model.architecture.layer_shapes if self._has_stock_experts else ()
        groups = FUSED_GROUPS[Kind.ATTENTION]
        return [(group, role.layer) for role in roles if role.kind is Kind.INDEXER for group in groups]

    @property
    def is_settled(self) -> bool:
        """Whether the plan file leaves no width to choose."""
        return len(self.file.pinned) == 2 * len(self.model.architecture.moe_layers) * self.model.architecture.experts

    @cached_property
    def least_bits(self) -> float:
        architecture = self.model.architecture
        return least_bits(architecture.moe_layers, architecture.experts, self.mix, self.file.pinned, self.bit_widths)

    @cached_property
    def bits(self) -> float:
        """The ceiling on the experts' mean bit width. If nothing fits, it is the lowest mean possible."""
        return self._asked_bits or self.most_bits or self.least_bits

    @property
    def _asked_bits(self) -> float | None:
        """The experts' mean bit width, unless it is to follow from a size or from GPUs."""
        if self.is_settled:
            return self.least_bits
        return self.budget.bits or (None if self.budget.size or self.gpus else self.file.bits)

    @property
    def limits(self) -> dict[str, Any]:
        """The values of `--bits` and `--size` that, with the serving flags, set this problem again."""
        if not self.has_auto_dense_bits:
            return {"bits": self.bits}
        # The experts' mean will follow from the measurement, so it cannot stand for the size.
        if not (size := self.budget.size):
            return {"bits": self._asked_bits}
        text = size_text(size).replace(" ", "")
        return {"bits": self._asked_bits, "size": text if parse_size(text, "--size") == size else f"{size}B"}

    @cached_property
    def most_bits(self) -> float | None:
        """The highest mean that fits. It stops at the source's size, since a larger copy would be no better."""
        low, high = math.ceil(self.least_bits * _STEP), math.floor(self.bit_widths[-1] * _STEP)
        if not self.fits(self.at(low / _STEP)):
            return None
        while low < high:
            middle = (low + high + 1) // 2
            build = self.at(middle / _STEP)
            is_allowed = self.fits(build) and build.total_bytes < self.source_bytes
            low, high = (middle, high) if is_allowed else (low, middle - 1)
        return low / _STEP

    @property
    def serving(self) -> dict[str, Any] | None:
        """The serving budget as a manifest and a plan file store it. None if nothing was asked."""
        budget = replace(self.budget, context=self.load.context) if self.gpus else self.budget
        stored = budget.to_json()
        return None if stored == ServingBudget().to_json() else stored

    @property
    def load(self) -> Load:
        context = self.budget.context or min(DEFAULT_CONTEXT, self.model.architecture.longest_context)
        return Load(context, self.budget.concurrency or 1, self.budget.caches, self.budget.vision, self.draft)

    def at(self, bits: float) -> Build:
        """The model at this mean bit width, spread as evenly over the layers as the pins allow."""
        return self._at(bits, self.dense_pins)

    def _at(self, bits: float, dense_pins: Widths) -> Build:
        layers = self.model.architecture.moe_layers
        means = [bits] * len(layers)
        if self.file.pinned:
            least, most = self._layer_ranges
            room = (most - least).mean()
            means = (least + (most - least) * (bits - least.mean()) / room if room else least).tolist()
        build = Build.planned(self.model, self._plan({}, dense_pins))
        return replace(build, layer_bits=dict(zip(layers, means, strict=True)))

    @cached_property
    def _layer_ranges(self) -> np.ndarray:
        architecture = self.model.architecture
        return layer_ranges(architecture.moe_layers, architecture.experts, self.mix, self.file.pinned, self.bit_widths)

    def layout(self, build: Build) -> Layout:
        return Layout.choose(build, self.gpus.count if self.gpus else 1, self.needs_plugin)

    @property
    def _usable_bytes(self) -> float | None:
        """The memory that vLLM may use on each GPU."""
        return self.gpus.usable_bytes(self.budget.utilization) if self.gpus else None

    def share(self, build: Build) -> GpuMemory | None:
        usable = self._usable_bytes
        return None if usable is None else fullest_share(build, self.layout(build), self.load, usable)

    def fits(self, build: Build) -> bool:
        share = self.share(build)
        return (not share or share.spare_bytes >= 0) and (not self.budget.size or build.total_bytes <= self.budget.size)

    def plan_with(self, layers: Mapping[int, LayerWidths]) -> Plan:
        """The plan that gives the experts these bit widths."""
        return replace(self._plan(layers, self.dense_pins), serving=self.serving)

    def _plan(self, layers: Mapping[int, LayerWidths], dense_pins: Widths) -> Plan:
        return Plan(self.group_size, self.dense_bits, layers, dense_pins, None, self.format)

    def loss(self, plan: Plan) -> float | None:
        """The predicted KL of a plan in nats a token, before tuning. None with no measurement."""
        if not self.measurement:
            return None
        dense = sum(costs[plan.dense_bits_of(key)] for key, costs in self._dense_costs.items())
        return predicted_loss(self.measurement.layers, plan.layers, self.bit_widths) + dense

    def plan(self, costs: Mapping[int, LayerCosts] | None = None) -> Plan:
        """Solve for the bit widths. With no costs or measurement they are spread evenly, which predicts the size."""
        architecture, costs = self.model.architecture, costs or (self.measurement.layers if self.measurement else None)
        costs = costs or even_costs(architecture.moe_layers, architecture.experts, self.bit_widths)
        # In a pipeline, one stage can overflow though the mean fits. It is then held to what its GPUs take, and the
        # other stages share the bits that it gives up.
        held: dict[int, LayerWidths] = {}
        while True:
            rest = [layer for layer in costs if layer not in held]
            spare = sum(self.bits - bit_widths.mean for bit_widths in held.values())
            bit_widths = held | (self._solve(costs, rest, self.bits + spare / len(rest)) if rest else {})
            plan = self.plan_with(dict(sorted(bit_widths.items())))
            if not (overflow := self._overflowing_stage(plan, held)):
                return plan
            held |= self._solve(costs, *overflow)

    def _solve(self, costs: Mapping[int, LayerCosts], layers: list[int], bits: float) -> dict[int, LayerWidths]:
        """The bit widths of some layers, with a mean of at most `bits` unless their pins need more."""
        chosen = {layer: costs[layer] for layer in layers}
        pins: Pins = {key: width for key, width in self.file.pinned.items() if key[0] in chosen}
        least = least_bits(layers, self.model.architecture.experts, self.mix, pins, self.bit_widths)
        return solve(chosen, max(bits, least), self.mix, pins, self.bit_widths)

    def _overflowing_stage(self, plan: Plan, held: Collection[int]) -> tuple[list[int], float] | None:
        """The layers of a stage that is not yet held and does not fit, and the mean width at which it would."""
        if (usable := self._usable_bytes) is None or not self.fits(self.at(self.bits)):
            return None
        build, architecture = Build.planned(self.model, plan), self.model.architecture
        layout = self.layout(build)
        shares = stage_shares(build, layout, self.load, usable)
        for stage, share in zip(layout.stages(architecture.layers), shares, strict=True):
            if share.spare_bytes < 0 and (layers := [n for n in stage if n in plan.layers and n not in held]):
                excess = 8 * layout.tensor * (1 - share.spare_bytes) / architecture.layer_expert_weights
                return layers, (sum(plan.layers[layer].mean for layer in layers) - excess) / len(layers)
        return None

    def _require_consistent(self) -> None:
        """Refuse flags that contradict each other, the plan file or the model."""
        budget, file, longest = self.budget, self.file, self.model.architecture.longest_context
        for flag, asked, planned in (
            ("--format", budget.format, file.format),
            ("--dense-bits", budget.dense_bits, file.dense_bits),
            ("--group-size", budget.group_size, file.group_size),
            ("--mix", budget.mix, file.mix),
        ):
            if asked and planned and asked != planned:
                raise InputError(
                    f"{flag} is {asked}, but {budget.plan} says {planned}. Drop the flag, or edit the plan."
                )
        if isinstance(budget, Recipe) and budget.engine is Engine.AUTO_ROUND and self.format != DEFAULT_FORMAT:
            raise InputError(f"--engine auto-round tunes only {DEFAULT_FORMAT}, and not {self.format}. Drop --engine.")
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
        if self.gpus:
            budget.require_usable_caches(self.gpus)


def expert_formats() -> dict[str, tuple[float, ...]]:
    """The formats that `--format` or a plan file may name, each with its bit widths."""
    return {key: _bit_widths(each) for key, each in plugin_formats().items()}


def format_taking(bits: float) -> str | None:
    """A format whose bit widths reach this mean: the default, if it can be."""
    keys = [key for key, widths in expert_formats().items() if widths[0] <= bits <= widths[-1]]
    return DEFAULT_FORMAT if DEFAULT_FORMAT in keys else next(iter(keys), None)


def _bit_widths(format: Format) -> tuple[float, ...]:
    """A format's bit widths, with whole ones as ints, as JSON files have them."""
    return tuple(bits if bits % 1 else int(bits) for bits in format.bit_widths)
