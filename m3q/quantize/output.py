"""The AutoRound checkpoint that `quantize` writes: which tensor goes where, and the config that describes it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from m3q.checkpoint.shards import Entry, Shard, shards_by_layer
from m3q.configs.auto_round import AUTO_ROUND, MIXED, auto_round_config, transformers_reads, with_quantization
from m3q.configs.plan import Plan
from m3q.configs.scheme import PLAIN, Scheme
from m3q.formats import gptq
from m3q.formats.integer import QuantizedWeight
from m3q.formats.spec import Shape
from m3q.models.model import Model
from m3q.models.planned import planned_scheme
from m3q.models.roles import DENSE_KINDS, GATE, GATE_UP, UP, Kind, Role
from m3q.tuning.grids import Rounded


@dataclass(frozen=True)
class Output:
    model: Model
    plan: Plan

    @cached_property
    def packed(self) -> dict[Role, tuple[Shape, Scheme]]:
        """Every matrix that is quantized. Experts are always stored singly, with gate and up apart."""
        architecture, stored = self.model.architecture, self.model.inventory.weights
        shapes = {role: shape for role, shape in architecture.shapes().items() if role.kind is Kind.EXPERT}
        # The others go by the source's own modules, which may fuse gate with up.
        shapes |= {role: weight.shape for role, weight in stored.items() if role.kind in DENSE_KINDS}
        schemes = {role: planned_scheme(self.plan, role) for role in shapes}
        return {role: (shapes[role], scheme) for role, scheme in schemes.items() if scheme != PLAIN}

    @cached_property
    def shards(self) -> dict[int | None, Shard]:
        """What is not packed keeps its values: the same bytes if the source has it unquantized, otherwise BF16."""
        model, tensors = self.model, self.model.checkpoint.tensors
        entries: dict[int | None, dict[str, Entry]] = defaultdict(dict)
        for name in model.inventory.passengers:
            entries[None][name] = Entry(tensors[name].spec, partial(model.passenger, name))
        for role, stored in model.inventory.weights.items():
            if role.kind is not Kind.EXPERT and role not in self.packed:
                entries[role.layer][stored.tensors.get("weight", f"{stored.module}.weight")] = model.unquantized(role)
        for role, entry in self.packed.items():
            module = model.module_name(role)
            entries[role.layer] |= {f"{module}.{suffix}": Entry(spec) for suffix, spec in gptq.layout(*entry).items()}
        return shards_by_layer(entries, model.architecture.layers)

    def pack(self, into: dict[str, torch.Tensor], role: Role, weight: Rounded) -> None:
        """Add the tensors of one quantized matrix, on the host, under their final names."""
        assert isinstance(weight, QuantizedWeight)
        if role.part == GATE_UP and role not in self.packed:
            for part, half in zip((GATE, UP), weight.split(len(weight.codes) // 2), strict=True):
                self.pack(into, role._replace(part=part), half)
        else:
            module = self.model.module_name(role)
            into |= {f"{module}.{suffix}": tensor.cpu() for suffix, tensor in gptq.encode(weight).items()}

    @property
    def total_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards.values())

    @property
    def stored_bits(self) -> float:
        """Bits for each routed-expert weight, scales and zero points included."""
        layouts = (gptq.layout(*entry) for role, entry in self.packed.items() if role.kind is Kind.EXPERT)
        size = sum(spec.nbytes for layout in layouts for spec in layout.values())
        return 8 * size / self.model.architecture.expert_weights

    def config(self) -> dict[str, Any]:
        """The source's own, with a section that describes the packing."""
        name_of = self.model.module_name
        schemes = {
            stored.module: PLAIN
            for role, stored in self.model.inventory.weights.items()
            if role.layer is not None and len(stored.shape) == 2 and role.kind is not Kind.EXPERT
        }
        schemes |= {name_of(role): scheme for role, (_, scheme) in self.packed.items()}
        layers_prefix = name_of(Role(Kind.NORM, "input", 0)).partition(".0.")[0]
        config = self.model.checkpoint.config
        # The standard name is kept only where a stock loader gains by it.
        method = AUTO_ROUND if transformers_reads(config.get("model_type"), {"quant_method": AUTO_ROUND}) else MIXED
        return with_quantization(config, auto_round_config(method, schemes, layers_prefix))
