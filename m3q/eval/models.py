"""The checkpoints of an evaluation, and how each candidate's original is found."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from m3q.checkpoint.range_cache import open_within
from m3q.checkpoint.source import ADAPTER_WEIGHTS, Source, as_read_for, source_named_by
from m3q.configs.budget import Cache
from m3q.configs.evaluation import NO_REFERENCE
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.errors import InputError
from m3q.formats.base import Format
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.model import Model
from m3q.models.tokenizer import generation_settings, load_tokenizer

_PROBED_WEIGHTS = 16
_PROBE_BYTES = 1 << 28
_NAME_IT = f"Name the original with --reference, or use --reference {NO_REFERENCE}."


@dataclass(frozen=True, eq=False)
class EvalModel:
    """A candidate or a reference. Its weights are loaded only when they are needed."""

    source: Source
    index: ModelIndex
    fingerprint: str
    manifest: Manifest | None
    fp8_caches: tuple[str, ...] = ()  # those that the torch paths round, which a reference has none of
    asked_cache: Cache = Cache.AUTO

    @classmethod
    def of(cls, source: Source) -> "EvalModel":
        index = ModelIndex.open(source)
        index.inventory.require_sound()
        if source.is_complete():
            Model.load(source)  # it refuses absurd weights, which a server would not
        return cls(source, index, source.fingerprint(), Manifest.of(source.folder))

    def as_candidate(self, cache: Cache = Cache.AUTO) -> "EvalModel":
        """The model with the caches that it is served with: its budget's, unless another type is asked for."""
        asked = replace(self, asked_cache=cache)
        return replace(asked, fp8_caches=tuple(name for name, kind in asked.served_caches.items() if kind is Cache.FP8))

    def has_files_of(self, other: "EvalModel") -> bool:
        return self.fingerprint == other.fingerprint and self.checksum == other.checksum

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def title(self) -> str:
        """The name, with any adapter's."""
        return f"{self.name} with the adapter {self.source.adapter}" if self.source.adapter else self.name

    @cached_property
    def checksum(self) -> str:
        return self.source.checksum()

    @cached_property
    def formats(self) -> set[Format]:
        return {weight.format for weight in self.index.inventory.weights.values()}

    @property
    def expert_format(self) -> str:
        """The name of its experts' format. Several are joined, with the one that takes most bytes first."""
        sizes = Counter[str]()
        for stored in self.index.experts:
            sizes[stored.format.name] += self.index.bytes_of(stored)
        first, *others = (name for name, _ in sizes.most_common())
        return " + ".join([first, *(name.removeprefix(f"{first.split()[0]} ") for name in others)])  # GGUF Q4_K + Q6_K

    @property
    def is_rounded(self) -> bool:
        """Whether its tensors or its manifest show that it has lost precision."""
        if any(format.is_coarse for format in self.formats):
            return True
        return bool(self.manifest and (self.manifest.is_rounded or self.manifest.source.get("is_rounded")))

    @property
    def may_round_activations(self) -> bool:
        """True for FP4 and FP8 weights, and for any config that declares a scheme for activations."""
        declares_one = '"input_activations": {' in json.dumps(quantization_section(self.index.config))
        return declares_one or not all(format.is_weight_only for format in self.formats)

    @property
    def served_caches(self) -> dict[str, Cache]:
        budgeted = self.budgeted_caches
        return budgeted if self.asked_cache is Cache.AUTO else dict.fromkeys(budgeted, self.asked_cache)

    @property
    def budgeted_caches(self) -> dict[str, Cache]:
        """The types of the KV cache and the indexer's that its budget has, and that `m3q serve` follows."""
        serving = (self.manifest and self.manifest.serving) or {}
        names = ["cache", "indexer_cache"] if self.index.architecture.indexer else ["cache"]
        return {
            name: Cache.FP8 if (serving.get(name) or serving.get("cache")) == Cache.FP8 else Cache.BF16
            for name in names
        }

    @property
    def has_cache_scales(self) -> bool:
        stored = self.index.inventory.weights.values()
        return any(name in each.activation_scales for each in stored for name in ("k_scale", "kv_scale"))

    @cached_property
    def loaded(self) -> Model:
        return Model.load(self.source).as_served(self.fp8_caches)

    @contextmanager
    def opened(self, capacity: int | None) -> Iterator[Model]:
        """The weights, with no more than `capacity` bytes of a hub model on the disk at a time."""
        with open_within(self.source, capacity) as checkpoint:
            yield Model.of(checkpoint, self.source.adapter).as_served(self.fp8_caches)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source, "Copy the model's tokenizer files there.")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return generation_settings(self.source)

    @cached_property
    def end_tokens(self) -> set[int]:
        listed = self.generation_config.get("eos_token_id")
        found = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return {token for token in found if isinstance(token, int)}


def find_references(candidates: Sequence[EvalModel], given: str | None, progress: Progress) -> list[EvalModel | None]:
    """Each candidate's reference: either all have one, or none has. Equal references are one object."""
    if given == NO_REFERENCE:
        return [None] * len(candidates)
    if given:
        named = EvalModel.of(Source.locate(given, any_format=True))
        references = [_with_adapter_of(candidate, named) for candidate in candidates]
    else:
        originals = {candidate: _original(candidate) for candidate in candidates if candidate.manifest}
        unrounded = (each for each in candidates if not each.is_rounded)
        known = list(originals.values()) or sorted(unrounded, key=_wholeness, reverse=True)[:1]
        if not known:
            progress.say(f"{candidates[0].name} has no manifest to name its original, so it is scored alone.")
            return [None] * len(candidates)
        references = [originals.get(candidate) or _presumed_original(candidate, known) for candidate in candidates]
    distinct: dict[Source, EvalModel] = {}
    return [distinct.setdefault(reference.source, reference) for reference in references]


def _wholeness(model: EvalModel) -> tuple[int, bool]:
    """Ranks models as originals: by their experts, and then unquantized before FP8. Ties keep the given order."""
    return model.index.architecture.experts, model.index.expert_bits >= 16


def _ancestors(model: EvalModel, locate: Callable[[str], Source] = Source.locate) -> Iterator[EvalModel]:
    """Yield the checkpoint that its manifest names, then the one that that one's names, and so on."""
    seen = {model.source.folder}
    while model.manifest:
        model = EvalModel.of(source_named_by(model.manifest, locate))
        if model.source.folder in seen:
            raise InputError(f"The manifests lead back to {model.name}, and not to an original.")
        seen.add(model.source.folder)
        yield model


def _lineage(model: EvalModel) -> list[EvalModel]:
    """The model and those of its ancestors that are on this machine, nearest first."""
    found = [model]
    with suppress(InputError):
        found.extend(_ancestors(model, _locate_offline))  # it keeps those that came before a failure
    return found


def _locate_offline(name: str) -> Source:
    repo, _, revision = name.partition("@")
    source = Source.locate(name) if Path(name).is_dir() else Source.cached(repo, revision or None)
    if not source or not source.is_complete():
        raise InputError(f"{name} is not on this machine.")
    return source


def _original(candidate: EvalModel) -> EvalModel:
    """The nearest ancestor that has lost nothing, with any adapter that was merged in on the way."""
    child, adapters = candidate, list[Path]()
    try:
        for ancestor in _ancestors(candidate):
            adapters += filter(None, [ancestor.source.adapter])
            was_rounded = child.manifest and child.manifest.source.get("is_rounded")
            # An unquantized copy may hide a rounding that only its own source shows.
            if not was_rounded and not any(each.is_rounded for each in _lineage(ancestor)):
                break
            child = ancestor
        else:
            raise InputError(
                f"{candidate.name} was made from {child.name}, which is itself quantized and names no original."
            )
        if adapters[1:]:
            raise InputError(f"{candidate.name} has several adapters merged in, and m3q merges only one.")
    except InputError as error:
        raise InputError(f"{error} {_NAME_IT}") from error
    return EvalModel.of(ancestor.source.with_adapter(adapters[0])) if adapters else ancestor


def _presumed_original(candidate: EvalModel, known: Sequence[EvalModel]) -> EvalModel:
    """For a candidate with no manifest: the original of all the others, or itself if it is one of theirs."""
    if len({each.fingerprint for each in known}) == 1 and not known[0].source.adapter:
        return known[0]
    bases = (EvalModel.of(each.source.with_adapter(None)) if each.source.adapter else each for each in known)
    if own := next((base for base in bases if candidate.has_files_of(base)), None):
        return own
    raise InputError(f"{candidate.name} has no manifest to say which model it was made from. {_NAME_IT}")


def _with_adapter_of(candidate: EvalModel, named: EvalModel) -> EvalModel:
    """The model that `--reference` names, with the candidate's adapter merged in unless it has it already."""
    manifests = (each.manifest for each in _lineage(candidate))
    if not (manifest := next((each for each in manifests if each and each.source.get("adapter")), None)):
        return named
    adapter, merged = Path(str(manifest.source["adapter"])), as_read_for(manifest, named.source)
    if merged.adapter:
        if merged.fingerprint() != manifest.source.get("fingerprint"):
            raise InputError(
                f"The adapter {adapter} has changed since it was merged into {candidate.name}. "
                "Put it back, or give a merged model as --reference."
            )
        return EvalModel.of(merged)
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        return named
    adapted = EvalModel.of(named.source.with_adapter(adapter))
    with ExitStack() as stack:
        models = [stack.enter_context(each.opened(_PROBE_BYTES)) for each in (candidate, adapted, named)]
        return adapted if _is_nearer(*models) else named


def _is_nearer(candidate: Model, adapted: Model, plain: Model) -> bool:
    """Whether the candidate is nearer to `adapted` than to `plain`, on some weights that the adapter changes.

    This tells another copy of the base model from a merged model. Rounding noise adds to both distances alike.
    """
    changed = (role for role in adapted.inventory.weights if adapted.adapter and adapted.adapter.changes(role))
    excess = 0.0
    for role in islice(changed, _PROBED_WEIGHTS):
        ours, with_adapter, without = (model.weight(role).double() for model in (candidate, adapted, plain))
        if ours.shape == without.shape:
            excess += ((ours - with_adapter).square() - (ours - without).square()).sum().item()
    return excess <= 0


def comparison_notes(candidate: EvalModel, reference: EvalModel, *, is_reference: bool) -> Iterator[str]:
    """What a reader must know of the pair. One that cannot be given the same tokens is refused.

    Where candidates are scored alone, `reference` is the first of them, which only lends its tokenizer.
    """
    if candidate.tokenizer.get_vocab() != reference.tokenizer.get_vocab():
        raise InputError(
            f"{candidate.name} and {reference.title} have different vocabularies, so they cannot be given the same "
            "prompts. Give the checkpoint's own original as --reference."
        )
    if candidate.tokenizer.chat_template != reference.tokenizer.chat_template:
        yield f"{candidate.name} has another chat template than {reference.title}, whose own was used for both."
    if "cache" in candidate.fp8_caches and not candidate.has_cache_scales:
        yield f"{candidate.name} has no scales for its FP8 cache, so they are 1, as in vLLM."
    if not is_reference:
        return
    if reference.is_rounded:
        yield f"The reference, {reference.name}, is itself quantized, so what it had lost is not counted."
    if (adapter := candidate.manifest and candidate.manifest.source.get("adapter")) and not reference.source.adapter:
        yield f"{candidate.name} has the adapter {PurePath(str(adapter)).name}, and {reference.name} was read as it is."
