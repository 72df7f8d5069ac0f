"""The checkpoints of an evaluation: the candidates, and the reference that they are held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from m3q.checkpoint.source import Source, as_read_for, source_named_by
from m3q.configs.evaluation import NO_REFERENCE
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.configs.stored import read_json
from m3q.errors import InputError
from m3q.models.model import Model
from m3q.models.survey import Survey
from m3q.models.tokenizer import load_tokenizer


@dataclass(frozen=True, eq=False)
class Subject:
    source: Source
    survey: Survey
    fingerprint: str

    @classmethod
    def of(cls, source: Source) -> "Subject":
        survey = Survey.open(source)
        survey.inventory.require_sound()
        return cls(source, survey, source.fingerprint())

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def model(self) -> Model:
        return Model.load(self.source).as_served()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source, "Copy the model's tokenizer files there.")

    @cached_property
    def end_tokens(self) -> set[int]:
        path = self.source.folder / "generation_config.json"
        listed = read_json(path).get("eos_token_id") if path.is_file() else None
        found = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return {token for token in found if isinstance(token, int)}


def find_reference(candidates: Sequence[Subject], given: str | None, progress: Progress) -> Subject | None:
    if given == NO_REFERENCE:
        return None
    if given:
        return Subject.of(as_read_for(Manifest.of(candidates[0].source.folder), Source.locate(given)))
    first, manifests = candidates[0], [Manifest.of(candidate.source.folder) for candidate in candidates]
    originals = {manifest.source.get("fingerprint"): manifest for manifest in manifests if manifest}
    if len(originals) > 1:
        raise InputError("These checkpoints were made from different originals. Name one with --reference.")
    if originals:
        try:
            return Subject.of(source_named_by(next(iter(originals.values()))))
        except InputError as error:
            raise InputError(f"{error} Name it with --reference, or use --reference {NO_REFERENCE}.") from error
    if first.survey.is_coarse:
        progress.say(f"{first.name} has no manifest to name its original, so it is scored alone. See --reference.")
        return None
    progress.say(f"{first.name} is not quantized, so it is its own reference.")
    return first


def comparison_notes(candidate: Subject, reference: Subject) -> list[str]:
    """Refuses a pair that cannot be given the same tokens."""
    if candidate.tokenizer.get_vocab() != reference.tokenizer.get_vocab():
        raise InputError(
            f"{candidate.name} and {reference.name} have different vocabularies, so they cannot be given the same "
            "prompts. Give the checkpoint's own original as --reference."
        )
    if candidate.tokenizer.chat_template != reference.tokenizer.chat_template:
        return [f"{candidate.name} has another chat template than {reference.name}, whose own was used for both."]
    return []
