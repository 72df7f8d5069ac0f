"""An output before it is written: its shards and its config. It is checked in that state, to fail first."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from m3q.checkpoint.shards import Shard
from m3q.configs.auto_round import with_quantization
from m3q.formats.spec import TensorSpec
from m3q.models.family import Family
from m3q.models.model import Model
from m3q.models.roles import Kind, Role
from m3q.models.survey import Survey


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
        has_tower = any(role.kind is Kind.VISION for role in names.passengers.values())
        return (
            family if (scoped or has_tower or self.for_transformers) and not self.drops_vision else family.text_only()
        )

    @property
    def roles(self) -> list[Role]:
        """Every text weight. A tied head is among them only if the checkpoint stores it."""
        head = [role for role in self.model.inventory.weights if role.kind is Kind.HEAD]
        return list(dict.fromkeys([*self.model.architecture.shapes(), *head]))

    @property
    def passengers(self) -> dict[str, str]:
        """Official name to the checkpoint's."""
        return {role.part: name for name, role in self.model.inventory.passengers.items() if name not in self._dropped}

    @cached_property
    def _dropped(self) -> list[str]:
        roles = self.model.inventory.passengers
        return [name for name, role in roles.items() if self.drops_vision and role.kind is Kind.VISION]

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


@dataclass(frozen=True)
class Draft:
    shards: list[Shard]
    config: dict[str, Any]
    left_out: dict[str, str]
    why: str  # this format
    notes: list[str] = field(default_factory=list)

    @cached_property
    def survey(self) -> Survey:
        return Survey.of(self.config, specs_of(self.shards))


def specs_of(shards: Iterable[Shard]) -> dict[str, TensorSpec]:
    return {name: spec for shard in shards for name, spec in shard.specs.items()}
