"""Hold a checkpoint's headers against its config before a GPU is filled. vLLM itself lets a missing norm through."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.source import Source
from m3q.errors import InputError
from m3q.formats.spec import TensorSpec
from m3q.loaders.served_model import convert_advice
from m3q.models.served import naming_faults
from m3q.models.survey import Survey


def check_if_present(name: str, revision: str | None, config: Mapping[str, Any]) -> bool:
    """False if the shards are not on this machine, as for a hub id at first, or a model streamed from a bucket."""
    source = Source(name, Path(name)) if Path(name).is_dir() else Source.cached(name, revision)
    if not source or not source.is_complete() or not any(source.folder.glob("*.safetensors")):
        return False
    servable_survey(name, config, Checkpoint.open(source.folder).specs)
    return True


def servable_survey(name: str, config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Survey:
    survey = Survey.of(config, specs)
    if faults := naming_faults(survey.family, survey.inventory.require_sound()):
        raise InputError(f"{faults[0]} {convert_advice(name)}")
    return survey
