"""The AutoRound checkpoint that `quantize` writes: which tensor goes where, and the config that describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.header import read_header
from m3q.checkpoint.writer import shard_name, stream_shard
from m3q.configs.plan import Plan
from m3q.configs.scheme import UNQUANTIZED, Scheme
from m3q.errors import InputError
from m3q.formats import gptq
from m3q.formats.integer import QuantizedWeight
from m3q.formats.plain import Plain
from m3q.formats.spec import Shape, TensorSpec
from m3q.models.architecture import Architecture
from m3q.models.model import Model
from m3q.models.roles import DENSE_KINDS, DOWN, GATE, GATE_UP, UP, Kind, Role

Kept = tuple[TensorSpec, Callable[[], torch.Tensor]]


def packed_schemes(architecture: Architecture, plan: Plan) -> dict[Role, Scheme]:
    """The scheme of each of the architecture's weights that the plan quantizes."""
    schemes = {}
    for role in architecture.shapes():
        if role.layer is not None and role.expert is not None:
            widths = plan.layers[role.layer]
            schemes[role] = Scheme((widths.down if role.part == DOWN else widths.gate_up)[role.expert], plan.group_size)
        elif role.kind in DENSE_KINDS and plan.dense_scheme:
            schemes[role] = plan.dense_scheme
    return schemes


@dataclass(frozen=True)
class Output:
    """The first shard holds what lies outside the layers; then each layer has its own."""

    model: Model
    plan: Plan

    @property
    def shards(self) -> list[str]:
        count = self.model.architecture.layers + 1
        return [shard_name(position, count) for position in range(count)]

    def shard_of(self, layer: int | None) -> str:
        return self.shards[0 if layer is None else layer + 1]

    @cached_property
    def packed(self) -> dict[Role, tuple[Shape, Scheme]]:
        """Every matrix that is quantized. Experts are always stored singly, with gate and up apart."""
        architecture, stored = self.model.architecture, self.model.inventory.weights
        shapes, schemes = architecture.shapes(), packed_schemes(architecture, self.plan)
        packed = {role: (shapes[role], scheme) for role, scheme in schemes.items() if role.kind is Kind.EXPERT}
        if dense := self.plan.dense_scheme:  # by the source's own modules, which may fuse gate with up
            packed |= {role: (weight.shape, dense) for role, weight in stored.items() if role.kind in DENSE_KINDS}
        return packed

    def pack(self, role: Role, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        """The tensors of one quantized matrix, on the host, under their final names."""
        if role.part == GATE_UP and role not in self.packed:
            gate, up = weight.split(len(weight.codes) // 2)
            return self.pack(role._replace(part=GATE), gate) | self.pack(role._replace(part=UP), up)
        module = self.model.module_name(role)
        return {f"{module}.{suffix}": tensor.cpu() for suffix, tensor in gptq.encode(weight).items()}

    def write_shard(self, folder: Path, layer: int | None, packed: Mapping[str, torch.Tensor]) -> None:
        """The announced tensors are written, and nothing else, so a matrix that an engine forgot is an error."""
        kept, path = self._kept[layer], folder / self.shard_of(layer)
        stream_shard(path, self._specs(layer), lambda name: kept[name][1]() if name in kept else packed[name])

    def has_shard(self, folder: Path, layer: int | None) -> bool:
        """Whether the shard is there, whole, and has this plan's tensors."""
        try:
            header = read_header(folder / self.shard_of(layer))
        except InputError:
            return False
        return {name: tensor.spec for name, tensor in header.items()} == self._specs(layer)

    @property
    def total_bytes(self) -> int:
        return sum(spec.nbytes for layer in self._kept for spec in self._specs(layer).values())

    @property
    def stored_bits(self) -> float:
        """Bits for each routed-expert weight, scales and zero points included."""
        layouts = (gptq.layout(*entry) for role, entry in self.packed.items() if role.kind is Kind.EXPERT)
        size = sum(spec.nbytes for layout in layouts for spec in layout.values())
        return 8 * size / self.model.architecture.expert_weights

    def config(self) -> dict[str, Any]:
        """The source's own config. Every linear of the layers has an entry, by its full name, so none is guessed."""
        name_of, weights = self.model.module_name, self.model.inventory.weights
        entries: dict[str, dict[str, Any]] = {
            stored.module: {"bits": UNQUANTIZED, "data_type": "float"}
            for role, stored in weights.items()
            if role.layer is not None and len(stored.shape) == 2 and role.kind is not Kind.EXPERT
        }
        entries |= {name_of(role): {"bits": scheme.bits} for role, (_, scheme) in self.packed.items()}
        widths = [scheme.bits for role, (_, scheme) in self.packed.items() if role.kind is Kind.EXPERT]
        quantization = {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_gptq",
            "bits": max(sorted(set(widths)), key=widths.count),
            "group_size": self.plan.group_size,
            "sym": True,
            "data_type": "int",
            "block_name_to_quantize": name_of(Role(Kind.NORM, "input", 0)).partition(".0.")[0],
            "extra_config": dict(sorted(entries.items())),
        }
        config = {
            key: {k: v for k, v in value.items() if k != "quantization_config"} if isinstance(value, dict) else value
            for key, value in self.model.checkpoint.config.items()
        }
        return config | {"quantization_config": quantization}

    def _specs(self, layer: int | None) -> dict[str, TensorSpec]:
        return {name: spec for name, (spec, _) in self._kept[layer].items()} | self._packed_specs[layer]

    @cached_property
    def _packed_specs(self) -> dict[int | None, dict[str, TensorSpec]]:
        specs: dict[int | None, dict[str, TensorSpec]] = {layer: {} for layer in self._kept}
        for role, entry in self.packed.items():
            module = self.model.module_name(role)
            specs[role.layer] |= {f"{module}.{suffix}": spec for suffix, spec in gptq.layout(*entry).items()}
        return specs

    @cached_property
    def _kept(self) -> dict[int | None, dict[str, Kept]]:
        """What keeps its values: the same bytes if the source has it unquantized, otherwise decoded to BF16."""
        model, tensors = self.model, self.model.checkpoint.tensors
        kept: dict[int | None, dict[str, Kept]] = {layer: {} for layer in (None, *range(model.architecture.layers))}
        for name in model.inventory.passengers:
            kept[None][name] = tensors[name].spec, partial(model.passenger, name)
        for role, stored in model.inventory.weights.items():
            if role.kind is not Kind.EXPERT and role not in self.packed:
                name = stored.tensors.get("weight", f"{stored.module}.weight")
                spec = tensors[name].spec if isinstance(stored.storage, Plain) else TensorSpec("BF16", stored.shape)
                kept[role.layer][name] = spec, partial(model.weight, role)
        return kept
