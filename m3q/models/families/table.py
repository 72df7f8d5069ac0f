"""The model families that m3q supports."""

from collections.abc import Mapping
from typing import Any

from m3q.errors import InputError
from m3q.models.families.base import Family
from m3q.models.families.glm4_moe import GLM4_MOE
from m3q.models.families.granite import GRANITE
from m3q.models.families.minimax_m2 import MINIMAX_M2
from m3q.models.families.minimax_m3 import MINIMAX_M3
from m3q.models.families.qwen3_moe import QWEN3_MOE

FAMILIES = (MINIMAX_M2, MINIMAX_M3, QWEN3_MOE, GLM4_MOE, GRANITE)


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    for family in FAMILIES:
        if model_type in family.model_types:
            return family.with_config(config)
    supported = ", ".join(f"{family.title} ({family.model_types[0]})" for family in FAMILIES)
    raise InputError(f"config.json has model_type {model_type!r}, which m3q cannot run. These work: {supported}.")


def served_family(config: Mapping[str, Any]) -> Family:
    """Return the family, with the tensor names that go with the config's model class."""
    family = family_of(config)
    is_text_only = family.vision and config.get("architectures") == [family.vision.text_only_class]
    return family.text_only() if is_text_only else family
