"""`Family`: a kind of model as data. It has tensor names by role, transformers' class, and what vLLM expects."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from m3q.formats.base import Shape
from m3q.models.architecture import Architecture, Config, ConfigSchema, build_architecture, section
from m3q.models.roles import DOWN, GATE, GATE_UP, UP, Kind, Role

# Role (kind, part) to its spellings, the official one first. `{E}` stands for the expert's number.
Names = Mapping[tuple[Kind, str], tuple[str, ...]]

COMMON_LAYER_NAMES: Names = {
    (Kind.NORM, "input"): ("input_layernorm",),
    (Kind.NORM, "post_attention"): ("post_attention_layernorm",),
    **{(Kind.ATTENTION, part): (f"self_attn.{part}_proj",) for part in "qkvo"},
    **{(Kind.BIAS, part): (f"self_attn.{part}_proj.bias",) for part in "qkv"},
    **{(Kind.NORM, part): (f"self_attn.{part}_norm",) for part in "qk"},
}
# For a family whose checkpoints use transformers' own names, with experts on their own or in its two stacks.
TRANSFORMERS_LAYER_NAMES: Names = {
    **COMMON_LAYER_NAMES,
    (Kind.ROUTER, "weight"): ("mlp.gate",),
    (Kind.ROUTER, "bias"): ("mlp.gate.e_score_correction_bias",),
    (Kind.EXPERT, GATE): ("mlp.experts.{E}.gate_proj",),
    (Kind.EXPERT, UP): ("mlp.experts.{E}.up_proj",),
    (Kind.EXPERT, DOWN): ("mlp.experts.{E}.down_proj", "mlp.experts.down_proj"),
    (Kind.EXPERT, GATE_UP): ("mlp.experts.gate_up_proj",),
    **{(Kind.SHARED_EXPERT, part): (f"mlp.shared_experts.{part}_proj",) for part in (GATE, UP, DOWN)},
    **{(Kind.DENSE_MLP, part): (f"mlp.{part}_proj",) for part in (GATE, UP, DOWN)},
}
_TOP_ROLES = {"embed_tokens": Role(Kind.EMBEDDING), "norm": Role(Kind.NORM, "final")}
_LAYER = re.compile(r"layers\.(0|[1-9][0-9]{0,5})\.(.+)")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)(0|[1-9][0-9]{0,5})(?=\.)")
_DRAFT = re.compile(r"((language_)?model\.){0,2}mtp[._]")


@dataclass(frozen=True)
class Vision:
    prefixes: tuple[str, ...]
    official_name: Callable[[str], str]
    shapes: Callable[[Config], dict[str, Shape]]  # by official name
    text_scope: str  # what the text model's names begin with when there is a tower beside it
    text_only_class: str
    needed_fields: tuple[str, ...]  # as in `Serving`
    # All of the config outside the text model's part, in one spelling and with defaults for what it lacks.
    complete_config: Callable[[Config], dict[str, Any]]


@dataclass(frozen=True)
class Serving:
    model_class: str
    # The config in its official form and complete, from any form that transformers may have saved it in.
    official_config: Callable[[Config], dict[str, Any]] = dict
    # Fields, by dotted path, that must be as `official_config` has them: vLLM takes a default in silence.
    needed_fields: tuple[str, ...] = ()
    optional_fields: tuple[str, ...] = ()  # the same, where vLLM's default is right
    unread_formats: tuple[str, ...] = ()  # by name: vLLM's class drops their scales
    block_name: str = "block_sparse_moe"  # under which vLLM looks up the experts' quantization
    asks_by_gate_and_up: bool = True  # otherwise vLLM looks up a dense MLP's quantization as `gate_up_proj` alone
    asks_about_routers: bool = False  # and would build one quantized if the config reached it
    reads_every_spelling: bool = False
    options: tuple[tuple[str, ...], ...] = ()  # of `vllm serve`: each a flag, and its value if it has one


def parser_options(tools: str, reasoning: str | None = None) -> tuple[tuple[str, ...], ...]:
    for_tools = ("--enable-auto-tool-choice",), ("--tool-call-parser", tools)
    return (("--reasoning-parser", reasoning), *for_tools) if reasoning else for_tools


@dataclass(frozen=True)
class Family:
    """Names here are module names: a tensor's name without `.weight`, `.qweight` and the like."""

    title: str
    model_types: tuple[str, ...]
    schema: ConfigSchema
    text_model: str  # transformers' class for the layers, with no head
    layer_names: Names  # relative to a layer
    serving: Serving
    moe_block: str = "mlp"  # the attribute of transformers' layer that holds the router and the experts
    router: str = "gate"  # the router's attribute in that block
    # What that class is given in place of the config's text part, for sequences of a given length.
    transformers_config: Callable[[Config, int], Config] = lambda text, length: text
    text_prefixes: tuple[str, ...] = ("model.",)
    head_names: tuple[str, ...] = ("lm_head",)
    vision: Vision | None = None
    stacks_experts: bool = False  # whether the official checkpoint has a layer's experts in two tensors
    norm_offset: float = 0.0  # a norm's gain is its stored weight plus this
    has_f32_routers: bool = False  # in the official checkpoint
    thinking_tags: tuple[str, str] | None = None  # around the reasoning that comes before an answer
    draft_layers: range = range(0)  # multi-token prediction, numbered after the last layer; `with_config` sets it

    def with_config(self, config: Config) -> "Family":
        """The same family, knowing which layers of this config's checkpoint belong to a draft model."""
        if not self.schema.key("draft_layers"):
            return self
        text = self.schema.complete(config)
        first, count = self.schema.size(text, "layers"), self.schema.size(text, "draft_layers", least=0)
        return replace(self, draft_layers=range(first, first + count))

    def architecture(self, config: Config) -> Architecture:
        return build_architecture(self.schema, config)

    def skeleton(self, config: Config, length: int) -> Any:
        """Build transformers' text model, for sequences of a given length."""
        import transformers

        model_class = getattr(transformers, self.text_model)
        text = self.transformers_config(section(config, "text_config", config), length)
        return model_class(model_class.config_class(**text))

    def passthrough_role(self, tensor: str) -> Role | None:
        """Give a role to a tensor that the text model does not run, and whose value passes through unchanged."""
        if self.vision and tensor.startswith(self.vision.prefixes):
            return Role(Kind.VISION, self.vision.official_name(tensor))
        layer = _LAYER.fullmatch(tensor.removeprefix(self.text_prefixes[0])) if self.draft_layers else None
        is_draft = _DRAFT.match(tensor) or (layer and int(layer[1]) in self.draft_layers)
        return Role(Kind.DRAFT, tensor) if is_draft else None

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
        return self.name_of(role) if role.is_bias else f"{self.name_of(role)}.{suffix}"

    def serve_options(self, has_tower: bool) -> list[tuple[str, ...]]:
        """List the options of `vllm serve` that do not depend on the machine."""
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
