"""A PEFT LoRA adapter, merged into each matrix as it is read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch

from m3q.checkpoint.header import StoredTensor, read_header
from m3q.checkpoint.reader import read_tensor
from m3q.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from m3q.configs.patterns import pattern_finds
from m3q.configs.stored import read_json
from m3q.errors import InputError
from m3q.formats.base import Shape, TensorSpec
from m3q.models.architecture import Architecture
from m3q.models.families.base import Family
from m3q.models.index import Inventory, allowed_shapes, is_stack, members_of, stored_shape
from m3q.models.roles import GATE_UP, Kind, Role

# The other ways to start, such as PiSSA, change the base weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NOT_MERGEABLE = ("alora_invocation_tokens", "layer_replication", "use_qalora", "fan_in_fan_out", "use_bdlora")
_FIRST_WITH_UPRIGHT_STACKS = (0, 19, 1)
_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<wrapping>(?:\.base_layer)*)"
    r"(?:\.lora_(?P<piece>A|B|embedding_A|embedding_B|magnitude_vector))?(?P<suffix>\.weight)?"
)
_STACKS = ("gate_up_proj", "down_proj")  # transformers' parameters of a layer's experts
_FACTORS_HELD = 8  # all experts of a stack have their factors in the same two tensors


@dataclass(frozen=True)
class AdapterConfig:
    alpha: float
    alpha_by_pattern: Mapping[str, float]
    is_rank_stabilized: bool
    is_dora: bool
    # Older releases of PEFT read stacked experts as [expert, in, out]. The shapes alone do not always tell.
    transposes_stacks: bool | None  # None if it names no release

    @classmethod
    def load(cls, path: Path) -> "AdapterConfig":
        config = read_json(path)
        odd = {key: config[key] for key in _NOT_MERGEABLE if config.get(key)}
        for key, allowed, default in (("peft_type", ("LORA",), None), ("init_lora_weights", _PLAIN_STARTS, True)):
            odd |= {} if config.get(key, default) in allowed else {key: config.get(key)}
        for key, value in odd.items():
            raise InputError(
                f"{path} has {key} {value!r:.40}, which m3q does not merge. Merge it with PEFT, then quantize."
            )
        alpha, patterns = config.get("lora_alpha"), config.get("alpha_pattern") or {}
        if not isinstance(patterns, dict) or not all(
            isinstance(n, int | float) and math.isfinite(n) for n in (alpha, *patterns.values())
        ):
            raise InputError(f"{path} needs numbers for lora_alpha and in alpha_pattern. Save the adapter again.")
        release = tuple(map(int, re.findall(r"\d{1,6}", str(config.get("peft_version")))[:3]))
        is_rank_stabilized, is_dora = bool(config.get("use_rslora")), bool(config.get("use_dora"))
        return cls(
            config["lora_alpha"],
            patterns,
            is_rank_stabilized,
            is_dora,
            release < _FIRST_WITH_UPRIGHT_STACKS if release else None,
        )

    def scale(self, module: str, rank: int) -> float:
        """The first pattern that matches the end of the name counts. It may name the module's `weight` too."""
        matching = (
            alpha
            for pattern, alpha in self.alpha_by_pattern.items()
            if any(pattern_finds(rf"(.*\.)?({pattern})$", name, anchored=True) for name in (module, f"{module}.weight"))
        )
        return next(matching, self.alpha) / (rank**0.5 if self.is_rank_stabilized else rank)


@dataclass(frozen=True)
class _Update:
    """An adapter's change to one weight as transformers has it, which may be fused, stacked or both."""

    pieces: Mapping[str, StoredTensor]
    scale: float
    experts: int  # 1 for a single matrix
    is_transposed: bool
    parts: int  # 2 for gate and up as one

    def applied(self, weight: torch.Tensor, place: int, read: Callable[[StoredTensor], torch.Tensor]) -> torch.Tensor:
        """Apply the update to the member at `place`, in F32."""
        expert, part = divmod(place, self.parts)
        pieces = {name: read(tensor) for name, tensor in self.pieces.items()}
        if "whole" in pieces:
            return pieces["whole"].view(-1, *weight.shape)[place].to(weight)
        first = pieces["A"].unflatten(0, (self.experts, -1))[expert].to(weight)
        second = pieces["B"].unflatten(1, (-1, self.experts))[..., expert].to(weight)
        left, right = (first.T, second.T) if self.is_transposed else (second, first)
        merged = torch.addmm(weight, left.chunk(self.parts)[part], right, alpha=self.scale)
        if "magnitude_vector" in pieces:  # DoRA
            merged *= pieces["magnitude_vector"].chunk(self.parts)[part].to(weight)[:, None] / merged.norm(
                dim=1, keepdim=True
            )
        return merged


class Adapter:
    def __init__(self, updates: Mapping[Role, list[tuple[_Update, int]]], experts: int) -> None:
        self._updates, self._experts = updates, experts
        self._read = lru_cache(_FACTORS_HELD)(read_tensor)

    @classmethod
    def open(
        cls,
        folder: Path,
        family: Family,
        architecture: Architecture,
        inventory: Inventory,
        specs: Mapping[str, TensorSpec],
    ) -> "Adapter":
        """Read an adapter's header. Every tensor must have a place in the model."""
        config, experts = AdapterConfig.load(folder / ADAPTER_CONFIG), architecture.experts
        shapes = allowed_shapes(architecture) | {
            role: specs[name].shape for name, role in inventory.passthrough.items()
        }
        groups: dict[tuple[bool, str, str, str], dict[str, StoredTensor]] = defaultdict(dict)
        names = {}
        for name, tensor in read_header(folder / ADAPTER_WEIGHTS).items():
            found = _NAME.fullmatch(name)
            module, wrapping, piece, suffix = found.groups() if found else ("", "", None, None)
            key = bool(piece), module, wrapping, ".weight" if piece else suffix or ""
            groups[key][(piece or "whole").removeprefix("embedding_")], names[key] = tensor, name

        updates = defaultdict(list)
        for key, pieces in sorted(groups.items()):  # a whole weight is replaced before any factors are added to it
            _, module, _, suffix = key
            for target in (module, *(f"{module}.{stack}" for stack in _STACKS)):
                role = family.passthrough_role(target + suffix) or family.role_of(target)
                members = members_of(role, experts) if role else []
                if not role or not all(member in shapes for member in members):
                    continue
                if update := _fitting(pieces, role, stored_shape(role, shapes, experts), config, target):
                    break
            else:
                sizes = " and ".join(str(tensor.spec) for tensor in pieces.values())
                raise InputError(
                    f"{names[key]} in {folder} ({sizes}) matches no weight of this {family.title} model, and leaving "
                    "it out would change the results. Give the adapter's own base model."
                )
            if architecture.tied_head and members[0].kind in (Kind.EMBEDDING, Kind.HEAD):
                raise InputError(
                    f"{names[key]} in {folder} changes one of the embedding and the head, and this model has one "
                    "matrix for both. Merge it with PEFT, untied, and quantize the result."
                )
            for place, member in enumerate(members):
                updates[member].append((update, place))
        if not updates:
            raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no tensor. Save the adapter again.")
        return cls(dict(updates), experts)

    def changes(self, role: Role) -> bool:
        return any(member in self._updates for member in members_of(role, self._experts))

    def merged(self, role: Role, weight: torch.Tensor) -> torch.Tensor:
        """Merge the adapter into a weight, and keep the weight's type, as PEFT does."""
        if not self.changes(role):
            return weight
        members = members_of(role, self._experts)
        stacked = weight.to(torch.float32, copy=True).view(len(members), -1, *weight.shape[1:][-1:])
        for member, matrix in zip(members, stacked, strict=True):
            for update, place in self._updates.get(member, ()):
                matrix.copy_(update.applied(matrix, place, self._read))
        return stacked.view_as(weight).to(weight.dtype)


def _fitting(
    pieces: Mapping[str, StoredTensor], role: Role, shape: Shape, config: AdapterConfig, module: str
) -> _Update | None:
    found = {name: tensor.spec.shape for name, tensor in pieces.items()}
    experts, parts = shape[0] if is_stack(role) else 1, 2 if role.part == GATE_UP else 1
    if found == {"whole": shape}:
        return _Update(pieces, 1, experts, False, parts)
    if len(shape) != 2 + is_stack(role) or not (rank := (found.get("A") or (0,))[0] // experts):
        return None
    if is_stack(role) and config.transposes_stacks is None:
        raise InputError(
            f'{ADAPTER_CONFIG} has no "peft_version", and releases of PEFT store the factors of {module} in different '
            'ways. Add the release that saved it, such as "0.17.1".'
        )
    is_transposed = role.kind is Kind.EMBEDDING or (is_stack(role) and bool(config.transposes_stacks))
    rows, columns = shape[-2:][:: -1 if is_transposed else 1]
    wanted: dict[str, Shape] = {"A": (experts * rank, columns), "B": (rows, experts * rank)}
    if config.is_dora and not is_transposed:
        wanted["magnitude_vector"] = (rows,)
    return _Update(pieces, config.scale(module, rank), experts, is_transposed, parts) if found == wanted else None
