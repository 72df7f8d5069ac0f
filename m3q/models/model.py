"""A checkpoint seen as a model: decoded weights by role, in any layout and storage format."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from m3q.checkpoint.reader import CPU, Checkpoint, are_equal
from m3q.checkpoint.source import Source
from m3q.checkpoint.writer import Entry
from m3q.errors import InputError
from m3q.formats.base import DTYPES, Activations, Parts, Shape, TensorSpec
from m3q.formats.faults import CACHE_RANGE, DAMAGED, F32_RANGE, range_fault
from m3q.formats.kv_cache import CACHE_SUFFIXES, through_fp8_cache
from m3q.formats.table import INT, PLAIN
from m3q.models.adapter import Adapter
from m3q.models.architecture import Architecture
from m3q.models.dialects.table import declared_activations
from m3q.models.families.base import Family
from m3q.models.families.table import family_of, served_family
from m3q.models.index import (
    Inventory,
    StoredWeight,
    allowed_shapes,
    is_stack,
    members_of,
    quantization_section,
    require_known,
    stored_shape,
    take_inventory,
    with_side_file,
)
from m3q.models.magnitudes import require_plausible, sampled_faults
from m3q.models.roles import GATE, GATE_UP, TABLE_KINDS, UP, Kind, Role

TABLE_ROWS = 8192  # of the head or the embedding, decoded or rounded at once: M3's has 1.2 billion weights

Rounding = Callable[[torch.Tensor], torch.Tensor]


class CacheRounding(NamedTuple):
    """How a server rounds one layer's `[heads, tokens, size]` operands on their way into its caches."""

    keys: Rounding | None
    values: Rounding | None
    indexer: Rounding | None  # its queries as well as its keys


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family: Family
    architecture: Architecture
    inventory: Inventory
    adapter: Adapter | None = None
    is_served: bool = False  # layers then compute as a server does, and not as the tuner needs
    fp8_caches: Collection[str] = ()  # of "cache" and "indexer_cache"

    @classmethod
    def open(cls, folder: Path) -> "Model":
        return cls.load(Source(str(folder), folder))

    @classmethod
    def load(cls, source: Source) -> "Model":
        """Open a source, downloading its weights if they are on the hub."""
        require_known(source)  # before the download
        return cls.of(source.downloaded(), source.adapter)

    @classmethod
    def of(cls, checkpoint: Checkpoint, lora: Path | None = None) -> "Model":
        family = family_of(checkpoint.config)
        inventory = take_inventory(family, checkpoint.config, checkpoint.specs).require_sound()
        for spare, kept in inventory.duplicates.items():
            if not are_equal(checkpoint.tensors[spare], checkpoint.tensors[kept]):
                raise InputError(f"{kept} and {spare} are the same weight, but differ. Remove the wrong one.")
        architecture = family.architecture(checkpoint.config)
        if faults := sampled_faults(checkpoint, inventory, architecture.experts):
            raise InputError(faults[0])
        adapter = Adapter.open(lora, family, architecture, inventory, checkpoint.specs) if lora else None
        return cls(checkpoint, family, architecture, inventory, adapter)

    def as_served(self, fp8_caches: Collection[str] = ()) -> "Model":
        return replace(self, is_served=True, fp8_caches=fp8_caches)

    @cached_property
    def quantization(self) -> Mapping[str, Any]:
        """The `quantization_config` that a server would read."""
        return quantization_section(with_side_file(self.checkpoint.config, self.checkpoint.folder))

    def names(self, role: Role) -> tuple[str, str]:
        """List the names by which a config may refer to a matrix: the official one, and the checkpoint's own."""
        return self._served_family.name_of(role), self.stored(role).module

    @cached_property
    def _served_family(self) -> Family:
        return served_family(self.checkpoint.config)

    def input_rounding(self, role: Role, device: torch.device = CPU) -> Rounding | None:
        """Return how a server rounds the inputs of a matrix, or of a layer's experts. None unless `is_served`."""
        if not self.is_served:
            return None
        members = members_of(role, self.architecture.experts)
        declared = declared_activations(self.quantization, self.stored(members[0]), self.names(members[0]))
        if not declared:
            return None
        scales = None
        if suffix := declared.scale_suffix:
            scales = torch.cat([self._input_scale(self.stored(member), suffix) for member in members]).to(device)
        return partial(_rounded, declared, scales)

    def _input_scale(self, stored: StoredWeight, suffix: str) -> torch.Tensor:
        if not (name := stored.activation_scales.get(suffix)):
            raise InputError(
                f"{stored.module}.{suffix} is missing, and config.json rounds activations by it. {DAMAGED}"
            )
        scale = self.checkpoint.read(name)
        if fault := range_fault(scale, F32_RANGE):
            raise InputError(f"{name} {fault}")
        return scale.float().flatten()

    def cache_rounding(self, layer: int, device: torch.device = CPU) -> CacheRounding:
        """Return how vLLM rounds what a layer caches."""
        keys = values = indexer = None
        if "cache" in self.fp8_caches:
            keys, values = (partial(through_fp8_cache, scale.to(device)) for scale in self._cache_scales(layer))
        if "indexer_cache" in self.fp8_caches:
            indexer = partial(through_fp8_cache, torch.ones((), device=device))
        return CacheRounding(keys, values, indexer)

    def _cache_scales(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The scales of the keys and of the values. One serves for both, and vLLM loads none beside an indexer."""
        names, indexer = self._cache_scale_names.get(layer, {}), self.architecture.indexer
        keys = names.get("k_scale") or names.get("kv_scale")
        if not keys or (indexer and layer in indexer.layers):
            return torch.ones(()), torch.ones(())
        return self._cache_scale(keys), self._cache_scale(names.get("v_scale", keys))

    def _cache_scale(self, name: str) -> torch.Tensor:
        scale = self.checkpoint.read(name)
        if scale.numel() not in (1, self.architecture.kv_heads):
            raise InputError(f"{name} must be one number, or one for each head. Export it again.")
        if fault := range_fault(scale, CACHE_RANGE):
            raise InputError(f"{name} {fault}")
        return scale.float().view(-1, 1, 1)

    @cached_property
    def _cache_scale_names(self) -> dict[int | None, dict[str, str]]:
        found = defaultdict[int | None, dict[str, str]](dict)
        for role, stored in self.inventory.weights.items():
            found[role.layer] |= {key: name for key, name in stored.activation_scales.items() if key in CACHE_SUFFIXES}
        return dict(found)

    def weight(self, role: Role, device: torch.device = CPU) -> torch.Tensor:
        """Decoded, and refused if damaged. Gate and up are joined or parted on request; stacks are read in part."""
        if holder := self.inventory.holder(role):
            index = role.expert if holder.expert is None else None
            matrix = self._decode(holder, device, index)
            return self._adapted(
                role, matrix if holder.part == role.part else matrix.chunk(2)[(GATE, UP).index(role.part)]
            )
        if is_stack(role):
            return torch.stack([self.weight(role._replace(expert=n), device) for n in range(self.architecture.experts)])
        if role.part == GATE_UP:
            return torch.cat([self.weight(role._replace(part=part), device) for part in (GATE, UP)])
        if role.kind is Kind.HEAD:
            return self.weight(Role(Kind.EMBEDDING), device)
        raise KeyError(role)

    def table(self, role: Role, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        """`weight` for the head or the embedding, in `dtype`. A packed one is never held in a wider type."""
        role = role if role in self.inventory.weights else Role(Kind.EMBEDDING)
        table = self._adapted(role, self._decode(role, device, None, dtype))
        return table.to(dtype or table.dtype)

    def stored(self, role: Role) -> StoredWeight:
        """The stored weight that is this matrix, or that has it inside."""
        return self.inventory.weights[self.inventory.holder(role) or role]

    def parts(
        self, stored: StoredWeight, device: torch.device = CPU, index: int | None = None
    ) -> dict[str, torch.Tensor]:
        return {suffix: self.checkpoint.read(name, device, index=index) for suffix, name in stored.tensors.items()}

    def unquantized(self, role: Role) -> Entry:
        """Lay out a weight for an output: in the type that it is stored in, or in BF16 if it has to be decoded."""
        stored = self.stored(members_of(role, self.architecture.experts)[0])
        dtype = self.checkpoint.tensors[stored.tensors["weight"]].spec.dtype if stored.scheme == PLAIN else "BF16"
        return Entry(TensorSpec(dtype, self.shape(role)), lambda: self.weight(role).to(DTYPES[dtype]))

    def shape(self, role: Role) -> Shape:
        return stored_shape(role, self._shapes, self.architecture.experts)

    @cached_property
    def _shapes(self) -> dict[Role, Shape]:
        return allowed_shapes(self.architecture)

    def module_name(self, role: Role) -> str:
        """The checkpoint's own name for a weight, or the official one for a member of a stack."""
        stored = self.inventory.weights.get(role)
        return stored.module if stored else self.family.name_of(role)

    def passthrough_tensor(self, name: str) -> torch.Tensor:
        """Read a vision or draft tensor, in the type that it is stored in."""
        tensor = self._adapted(self.inventory.passthrough[name], self.checkpoint.read(name))
        return require_finite(tensor, name) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor

    def passthrough_entry(self, name: str) -> Entry:
        """Lay out a vision or draft tensor for an output: a plain copy, unless the adapter changes it."""
        tensor, is_changed = (
            self.checkpoint.tensors[name],
            self.adapter and self.adapter.changes(self.inventory.passthrough[name]),
        )
        return Entry(tensor.spec, lambda: self.passthrough_tensor(name)) if is_changed else Entry.copy_of(tensor)

    def expect(self, layers: Sequence[int | None], experts: Collection[int]) -> None:
        """Prefetch these layers, and of their experts only these.

        The layer None is all that lies outside the layers.
        """
        wanted = {None, *experts}
        by_layer = self._tensors_by_layer
        self.checkpoint.expect(
            [name for layer in layers for name, expert in by_layer.get(layer, ()) if expert in wanted]
        )

    @cached_property
    def _tensors_by_layer(self) -> dict[int | None, list[tuple[str, int | None]]]:
        """Each layer's tensor names with their experts, in the order of the shards."""
        roles = {name: role for role, stored in self.inventory.weights.items() for name in stored.tensors.values()}
        roles |= self.inventory.passthrough
        tensors, found = self.checkpoint.tensors, defaultdict(list)
        for name in sorted(roles, key=lambda name: (str(tensors[name].shard), tensors[name].offset)):
            found[roles[name].layer].append((name, roles[name].expert))
        return dict(found)

    def _adapted(self, role: Role, weight: torch.Tensor) -> torch.Tensor:
        if not self.adapter or not self.adapter.changes(role):
            return weight
        if not is_finite(merged := self.adapter.merged(role, weight)):
            raise InputError(f"The adapter gives NaN or infinite values in {role.kind} {role.part}. Save it again.")
        return merged

    def _decode(
        self, role: Role, device: torch.device, index: int | None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        stored = self.inventory.weights[role]
        parts = self.parts(stored, device, index)
        try:
            is_large = role.kind in TABLE_KINDS and _splits_by_rows(stored)
            decoded = _decoded_by_rows(stored, parts, device, dtype) if is_large else stored.format.decode(parts)
            decoded = decoded[tuple(map(slice, stored.shape[-decoded.ndim :]))]  # EXL3 pads its matrices
        except InputError as error:
            raise InputError(f"{stored.module} cannot be decoded. {error}") from error
        peak = torch.stack(decoded.aminmax()).abs().max().item()
        if not math.isfinite(peak):
            require_finite(decoded, " or ".join(stored.tensors.values()))
        require_plausible(decoded, peak, role, stored.module)
        return decoded


def _splits_by_rows(stored: StoredWeight) -> bool:
    format, scheme = stored.format, stored.scheme
    if format == INT or scheme == PLAIN or not format.stock_scheme(scheme):
        return format == INT
    return not any(rows % format.block(scheme)[0] for rows in (stored.shape[0], TABLE_ROWS))


def _decoded_by_rows(
    stored: StoredWeight, parts: Parts, device: torch.device, dtype: torch.dtype | None
) -> torch.Tensor:
    decoded, format = torch.empty(stored.shape, dtype=dtype or torch.float32, device=device), stored.format
    for start in range(0, len(decoded), TABLE_ROWS):
        rows = slice(start, start + TABLE_ROWS)
        decoded[rows] = format.decode({key: format.shard(key, part, stored.shape, rows) for key, part in parts.items()})
    return decoded


def _rounded(declared: Activations, scales: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return declared.format.round_inputs(inputs.float(), scales).to(inputs.dtype)


def is_finite(tensor: torch.Tensor) -> bool:
    # The extremes carry any NaN or infinity, and finding them makes no copy.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(weight: torch.Tensor, name: str) -> torch.Tensor:
    if not is_finite(weight):
        raise InputError(f"{name} holds NaN or infinite values. The source is damaged: download it again.")
    return weight
