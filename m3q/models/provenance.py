"""What a manifest records of the checkpoint that a run read."""

from typing import Any

from m3q.checkpoint.source import Source
from m3q.checkpoint.work import Identity
from m3q.configs.manifest import Manifest
from m3q.models.survey import Survey


def describe_source(source: Source, survey: Survey, run: Identity) -> dict[str, Any]:
    """docs/formats.md describes each field."""
    manifest = Manifest.of(source.folder)
    own_bits = survey.expert_bits if survey.is_coarse else None
    rounded_bits = (manifest and manifest.rounded_bits) or own_bits
    return {
        **source.describe(),
        "fingerprint": run.settings["source"],
        "checksum": source.checksum_from(run.inputs.checksums()),
        "family": survey.family.model_types[0],
        "total_bytes": survey.total_bytes,
        "is_rounded": rounded_bits is not None,
        "rounded_bits": rounded_bits,
        "earlier_adapters": manifest.adapters if manifest else [],
    }
