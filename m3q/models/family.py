"""What m3q must know about a model family: its names, its dimensions and its transformers classes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from m3q.models.architecture import Architecture
from m3q.models.roles import Kind, Role
from m3q.models.serving import Serving, Vision

# Role (kind, part) to its spellings, the official one first. `{E}` stands for the expert's number.
Names = Mapping[tuple[Kind, str], tuple[str, ...]]

COMMON_LAYER_NAMES: Names = {
    (Kind.NORM, "input"): ("input_layernorm",),
    (Kind.NORM, "post_attention"): ("post_attention_layernorm",),
    **{(Kind.ATTENTION, part): (f"self_attn.{part}_proj",) for part in "qkvo"},
}
_TOP_ROLES = {"embed_tokens": Role(Kind.EMBEDDING), "norm": Role(Kind.NORM, "final")}
_LAYER = re.compile(r"layers\.(0|[1-9][0-9]{0,5})\.(.+)")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)(0|[1-9][0-9]{0,5})(?=\.)")
_DRAFT = re.compile(r"((language_)?model\.){0,2}mtp[._]")


@dataclass(frozen=True)
class Family:
    """Names here are module names: a tensor's name without `.weight`, `.qweight` and the like."""

    title: str
    model_types: tuple[str, ...]
    architecture: Callable[[Mapping[str, Any]], Architecture]
    # transformers' text model, without weights, for a config and sequences of a given length.
    skeleton: Callable[[Mapping[str, Any], int], Any]
    layer_names: Names  # relative to a layer
    moe_block: str  # the attribute of transformers' layer that holds the router and the experts
    router: str  # the router's attribute in that block
    serving: Serving
    text_prefixes: tuple[str, ...] = ("model.",)
    head_names: tuple[str, ...] = ("lm_head",)
    vision: Vision | None = None
    stacks_experts: bool = False  # whether the official checkpoint has a layer's experts in two tensors
    has_f32_routers: bool = False  # in the official checkpoint
    thinking_tags: tuple[str, str] | None = None  # around the reasoning that comes before an answer

    def passenger_role(self, tensor: str) -> Role | None:
        """For a tensor that the text model does not run, and whose value passes through unchanged."""
        if self.vision and tensor.startswith(self.vision.prefixes):
            return Role(Kind.VISION, self.vision.official_name(tensor))
        return Role(Kind.DRAFT, tensor) if _DRAFT.match(tensor) else None

    def role_of(self, module: str) -> Role | None:
        if module in self.head_names:
            return Role(Kind.HEAD)
        prefix = max((prefix for prefix in self.text_prefixes if module.startswith(prefix)), key=len, default=None)
        if prefix is None:
            return None
        relative = module.removeprefix(prefix)
        if match := _LAYER.fullmatch(relative):
            return self.layer_role(int(match[1]), match[2])
        return _TOP_ROLES.get(relative)

    def layer_role(self, layer: int, relative: str) -> Role | None:
        number = _EXPERT_NUMBER.search(relative)
        found = self._by_spelling.get(_EXPERT_NUMBER.sub("{E}", relative))
        return found and Role(*found, layer, int(number[0]) if number else None)

    def name_of(self, role: Role) -> str:
        """The official name of a text weight."""
        if role.kind is Kind.HEAD:
            return self.head_names[0]
        if role.layer is None:
            return self.text_prefixes[0] + next(name for name, top in _TOP_ROLES.items() if top == role)
        spellings = self.layer_names[role.kind, role.part]
        relative = next(name for name in spellings if ("{E}" in name) == (role.expert is not None))
        return f"{self.layers_prefix}.{role.layer}.{relative.format(E=role.expert)}"

    @property
    def layers_prefix(self) -> str:
        return f"{self.text_prefixes[0]}layers"

    def tensor_name(self, role: Role, suffix: str = "weight") -> str:
        is_bare = role.kind is Kind.ROUTER and role.part == "bias"
        return self.name_of(role) if is_bare else f"{self.name_of(role)}.{suffix}"

    def serve_options(self, has_tower: bool) -> list[tuple[str, ...]]:
        """Those of `vllm serve` that do not depend on the machine."""
        lacks_tower = self.vision and self.serving.model_class != self.vision.text_only_class and not has_tower
        return [*self.serving.options, *([("--language-model-only",)] if lacks_tower else [])]

    def text_only(self) -> "Family":
        """The same family, with the names and class that are official for a checkpoint with no vision tower."""
        if not self.vision:
            return self
        prefix, head = (
            names[0].removeprefix(self.vision.text_scope) for names in (self.text_prefixes, self.head_names)
        )
        return replace(
            self,
            serving=replace(self.serving, model_class=self.vision.text_only_class),
            text_prefixes=(prefix, *self.text_prefixes),
            head_names=(head, *self.head_names),
        )

    @cached_property
    def _by_spelling(self) -> dict[str, tuple[Kind, str]]:
        return {name: role for role, spellings in self.layer_names.items() for name in spellings}
