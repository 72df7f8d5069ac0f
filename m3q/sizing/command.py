"""The flags of `vllm serve` for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from m3q.models.survey import Survey
from m3q.sizing.options import LOOPBACK


def serve_flags(survey: Survey, serving: Mapping[str, Any] | None) -> list[str]:
    """For a model card and a next command. `serving` is the manifest's."""
    options = [LOOPBACK, *survey.family.serve_options(has_tower=bool(survey.vision_tensors))]
    return [word for option in options for word in option]
