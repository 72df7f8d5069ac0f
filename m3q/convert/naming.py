"""The official names and config that a conversion gives its output, and `--target bf16`, which needs no more."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from m3q.checkpoint.writer import Entry, Shard
from m3q.configs.quantization import with_quantization
from m3q.models.families.base import Family
from m3q.models.model import Model
from m3q.models.roles import DOWN, GATE_UP, Kind, Role
from m3q.quantize.output import OutputLayout, shards_by_layer


@dataclass(frozen=True)
class Naming:
    """The official names and config of a model, with its vision tower or without."""

    model: Model
    drops_vision: bool
    for_transformers: bool = False  # which has no class for the text-only names

    @cached_property
    def family(self) -> Family:
        family, names = self.model.family, self.model.inventory
        scoped = family.vision and family.vision.text_scope in names.weights[Role(Kind.EMBEDDING)].module
        has_tower = any(role.kind is Kind.VISION for role in names.passthrough.values())
        return (
            family if (scoped or has_tower or self.for_transformers) and not self.drops_vision else family.text_only()
        )

    @property
    def roles(self) -> list[Role]:
        """Every text weight. A tied head is among them only if the checkpoint stores it."""
        head = [role for role in self.model.inventory.weights if role.kind is Kind.HEAD]
        return list(dict.fromkeys([*self.model.architecture.shapes(), *head]))

    @property
    def passthrough(self) -> dict[str, str]:
        """Official name to the checkpoint's."""
        return {role.part: name for name, role in self.model.inventory.passthrough.items() if name not in self._dropped}

    @cached_property
    def _dropped(self) -> list[str]:
        roles = self.model.inventory.passthrough
        return [name for name, role in roles.items() if self.drops_vision and role.kind is Kind.VISION]

    def shards(self, roles: Iterable[Role], parts_of: Callable[[Role], dict[str, Entry]]) -> list[Shard]:
        """One for what lies outside the layers, and one for each layer."""
        model, name_of = self.model, self.family.tensor_name
        outside = [(None, official, model.passthrough_entry(name)) for official, name in self.passthrough.items()]
        parts = [(role.layer, name_of(role, key), part) for role in roles for key, part in parts_of(role).items()]
        return shards_by_layer([*outside, *parts], model.architecture.layers)

    def left_out(self, activation_scales: list[str]) -> dict[str, str]:
        return self.model.inventory.left_out(activation_scales, self._dropped)

    def config(self, quantization: Mapping[str, Any] | None = None) -> dict[str, Any]:
        serving, checkpoint = self.family.serving, self.model.checkpoint
        config = serving.official_config(checkpoint.config) | {"architectures": [serving.model_class]}
        modules = config.get("auto_map")
        if isinstance(modules, dict) and not all(
            (checkpoint.folder / f"{str(m).split('.')[0]}.py").exists() for m in modules.values()
        ):
            del config["auto_map"]  # a re-save keeps the entry, and loses the code that it points to
        is_text_only = self.family.vision and serving.model_class == self.family.vision.text_only_class
        return with_quantization(config, quantization, has_transformers_class=not is_text_only)


def decoded_layout(naming: Naming) -> OutputLayout:
    model, roles = naming.model, naming.roles
    if model.family.stacks_experts:
        roles = [role for role in roles if role.kind is not Kind.EXPERT]
        roles += [Role(Kind.EXPERT, part, layer) for layer in model.architecture.moe_layers for part in (GATE_UP, DOWN)]
    shards = naming.shards(roles, lambda role: {"weight": model.unquantized(role)})
    why = "unquantized, which transformers and vLLM load with no plugin"
    return OutputLayout(shards, naming.config(), naming.left_out(model.inventory.activation_scales), why)
