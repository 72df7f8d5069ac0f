"""`--tasks kl`: stream both models over a text, a layer at a time, and measure how far they diverge."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from m3q.checkpoint.range_cache import check_capacity
from m3q.checkpoint.source import Source
from m3q.checkpoint.store import Store
from m3q.checkpoint.writer import require_disk
from m3q.configs.budget import Cache
from m3q.configs.evaluation import KL, Backend, Evaluation
from m3q.configs.progress import Progress
from m3q.configs.stored import digest
from m3q.errors import InputError
from m3q.eval.cache import cache_folder, cache_root, owns_v1_results
from m3q.eval.comparison import resampled_interval
from m3q.eval.models import EvalModel
from m3q.eval.tasks.graded import Metric
from m3q.eval.text import ScoredText, default_text, text_windows, users_text
from m3q.eval.trace import SAMPLED_TOKENS, Trace, divergence, record
from m3q.formats.base import Shape
from m3q.models.arithmetic import onednn_products
from m3q.models.model import Model
from m3q.models.roles import Kind, Role
from m3q.models.stream import compute_dtype

_WINDOW = {"cuda": 2048, "cpu": 512}
_TOKENS = {"cuda": 32_768, "cpu": 4096}
_TRACE = "trace"
_BY_TOKEN = "{}-by-token.safetensors".format
_UNRELATED = 0.7  # a relative error of hidden states; a random rotation gives 1.4


@dataclass(frozen=True)
class KlTask:
    reference: EvalModel
    text: ScoredText
    device: torch.device
    notes: list[str]
    evaluation: Evaluation
    capacity: int | None  # of the disk, for each model that is on the hub

    @classmethod
    def prepare(
        cls,
        evaluation: Evaluation,
        candidates: Sequence[EvalModel],
        reference: EvalModel,
        device: torch.device,
        progress: Progress,
    ) -> "KlTask":
        architecture, notes = reference.index.architecture, []
        for each in candidates:
            if _shapes_that_pruning_keeps(each) != _shapes_that_pruning_keeps(reference):
                raise InputError(
                    f"{each.name} and {reference.name} differ in shape. Give its own original as --reference."
                )
            if (experts := each.index.architecture.experts) != architecture.experts:
                notes.append(
                    f"{KL}: {each.name} has {experts} experts in a layer and its reference {architecture.experts}, "
                    "so their routing is not compared."
                )
        reach = architecture.indexer.reach if architecture.indexer else 0
        length = evaluation.seq_len or min(max(_WINDOW[device.type], 2 * reach), architecture.longest_context)
        if length > architecture.longest_context:
            raise InputError(f"--seq-len is {length:,}. The model takes {architecture.longest_context:,} at most.")
        count = evaluation.limit or max(_TOKENS[device.type] // length, 1)
        text = _read_text(evaluation, candidates, reference, count, length)
        for name, tokens in Counter(text.sources.tolist() if evaluation.text else {text.name: len(text.roles)}).items():
            if tokens < length and evaluation.seq_len:
                raise InputError(f"{name} has {tokens:,} tokens, fewer than --seq-len {length}. Give a longer --text.")
            if (filled := max(tokens // length, 1)) < (evaluation.limit or 0):
                notes.append(f"{KL}: {name} fills only {filled} of the {count} windows asked for.")
        length, tokens = max(text.lengths), len(text.roles)
        if length <= reach:
            notes.append(f"{KL}: the indexer acts only past {reach:,} tokens, and the windows have {length:,}.")
        if evaluation.url or evaluation.reference_url or evaluation.backend is Backend.VLLM:
            notes.append(f"{KL}: it ran in torch, on the checkpoints' files, and says nothing about any server.")
        if evaluation.max_drop is not None and evaluation.kl_bound is None:
            notes.append(f"{KL}: beside other tasks, --max-drop does not gate it. --max-kl does.")
        numbers = (architecture.layers * min(SAMPLED_TOKENS, tokens) + 2 * tokens) * architecture.hidden_size
        remote = [each for each in dict.fromkeys((*candidates, reference)) if not each.source.is_complete()]
        capacity = evaluation.max_disk // len(remote) if evaluation.max_disk and remote else None
        for each in remote if capacity else ():
            check_capacity(evaluation.max_disk or 0, each.index.specs, architecture.layers, len(remote), progress)
        downloads = [(each.source.folder, min(each.source.missing_bytes(), capacity or sys.maxsize)) for each in remote]
        try:
            require_disk([(cache_root(), 2 * 4 * numbers), *downloads])
        except InputError as error:
            raise InputError(f"{error}{' --max-disk limits the downloads.' if remote else ''}") from error
        return cls(reference, text, device, notes, evaluation, capacity)

    @onednn_products()
    def run(self, candidates: Sequence[EvalModel], progress: Progress) -> list[dict[str, Any]]:
        dtype, text = compute_dtype(self.device), self.text
        other = torch.float32 if dtype == torch.bfloat16 else torch.bfloat16
        progress.say(f"{KL}: {len(text.roles):,} tokens of {text.name}, in windows of {max(text.lengths):,}.")
        about: dict[str, Any] = {"text": text.name, "text_digest": digest(text.windows)}
        about["precision"] = {"compared": _name(dtype), "noise_floor": _name(other)}
        key = {"windows": about["text_digest"], "device": self.device.type, "dtype": _name(dtype)}
        folder, results = cache_folder(self.reference, key, None if self.reference.may_round_activations else key), []
        with FileLock(folder / "lock"), ExitStack() as stack:  # a second run waits, and then finds the work done
            opened: dict[Source, Model] = {}

            def weights(model: EvalModel) -> Model:
                if model.source not in opened:
                    opened[model.source] = stack.enter_context(model.opened(self.capacity))
                return opened[model.source].as_served(model.fp8_caches)

            reference = Trace(self.reference, cache(weights), text, self.device, dtype, Store(folder / _TRACE))
            if self.evaluation.fresh:
                reference.store.discard("")
            noise = _Comparison(reference, self.reference, other)
            record("Reference", [reference] if noise.is_done() else [reference, noise.trace], progress)
            floor = {key: noise.result()[key] for key in ("mean", "p99", "top1_agreement", "layers")}
            for number, each in enumerate(candidates, 1):
                title = f"Candidate {number}" if candidates[1:] else "Candidate"
                results.append(self._result(title, each, reference, progress) | {"noise_floor": floor} | about)
        return results

    def _result(self, title: str, model: EvalModel, reference: "Trace", progress: Progress) -> dict[str, Any]:
        text, lengths = self.text, self.text.lengths
        has_parts = bool(text.by_source or text.predicts_assistant.any())
        comparisons = [_Comparison(reference, model, reference.dtype, keeps_tokens=has_parts)]
        if self.evaluation.cache is Cache.FP8:
            comparisons.append(_Comparison(reference, replace(model, fp8_caches=()), reference.dtype))
        record(title, [each.trace for each in comparisons if not each.is_done()], progress)
        found, *with_bf16_cache = (each.result() for each in comparisons)

        windows = list(zip(found.pop("by_window"), lengths, strict=True))
        interval = resampled_interval(Metric(_weighted_mean(windows), windows, _weighted_mean))
        result = {"metric": "mean KL", "candidate": found["mean"], "reference": 0.0, "delta": found["mean"]}
        result |= {"interval": interval, "higher_is_better": False, "samples": len(lengths), "seq_len": max(lengths)}
        result |= {"tokens": sum(lengths), **found}
        if has_parts:
            result |= _by_part(comparisons[0].by_token(), text)
        if with_bf16_cache:
            result["with_bf16_cache"] = {key: with_bf16_cache[0][key] for key in ("mean", "p99", "top1_agreement")}
        # Rotating or rescaling the residual stream changes every hidden state, and no prediction.
        if found["top1_agreement"] > 0.5 and all(layer["output_error"] > _UNRELATED for layer in found["layers"]):
            result["layers"] = [layer | {"output_error": None} for layer in found["layers"]]
            self.notes.append(
                f"{KL}: {model.name} keeps its hidden states in another basis than its reference, "
                "so they are not compared by layer."
            )
        return result


def _shapes_that_pruning_keeps(model: EvalModel) -> dict[Role, Shape]:
    """Those of all weights but the routed experts, their routers, and the head, which a copy may have untied."""
    shapes = model.index.architecture.other_shapes
    return {role: shape for role, shape in shapes.items() if role.kind not in (Kind.ROUTER, Kind.HEAD)}


def _read_text(
    evaluation: Evaluation, candidates: Sequence[EvalModel], reference: EvalModel, count: int, length: int
) -> ScoredText:
    """Each --text gives the windows that it would give alone."""
    request = reference.tokenizer, count, length, reference.index.architecture.vocab_size
    if not evaluation.text:
        return default_text(*request, is_balanced=not evaluation.limit)
    manifests = (each.manifest for each in candidates)
    seen = [manifest.calibration for manifest in manifests if manifest and manifest.calibration]
    paths = list({path.resolve(): path for path in evaluation.text}.values())
    return users_text(paths, [text_windows(path, *request, seen) for path in paths])


def _weighted_mean(pairs: Sequence[tuple[float, int]]) -> float:
    return fmean(*zip(*pairs, strict=True))


def _by_part(kl: np.ndarray, text: ScoredText) -> dict[str, Any]:
    """Average each token's KL over the assistant's turns, and over each source."""

    def figures(marks: np.ndarray) -> dict[str, Any]:
        return {"mean": max(float(kl[marks].mean()), 0.0), "tokens": int(marks.sum())}

    def assistant(marks: np.ndarray) -> dict[str, Any]:
        return {"assistant": figures(marks)} if marks.any() else {}

    sources = {name: figures(own) | assistant(own & text.predicts_assistant) for name, own in text.by_source.items()}
    return assistant(text.predicts_assistant) | ({"by_source": sources} if sources else {})


@dataclass(frozen=True)
class _Comparison:
    """A model against the reference. The result is kept in the reference's store, and the model's trace is not."""

    reference: "Trace"
    model: EvalModel
    dtype: torch.dtype
    keeps_tokens: bool = False  # each token's KL, beside the result

    @property
    def _key(self) -> str:
        return digest(self.model.checksum, _name(self.dtype), *self.model.fp8_caches)

    @cached_property
    def trace(self) -> "Trace":
        is_same = self.model.has_files_of(self.reference.model) and not self.model.fp8_caches
        if is_same and self.dtype == self.reference.dtype:
            return self.reference
        own = Store(self.reference.store.folder / self._key)
        return replace(self.reference, model=self.model, dtype=self.dtype, store=own)

    def is_done(self) -> bool:
        store, v1_name = self.reference.store, f"{digest(self.model.fingerprint, _name(self.dtype))}.json"
        rounds_more = self.model.may_round_activations or self.model.fp8_caches  # than version 1 did
        if owns_v1_results(self.model) and not rounds_more and store.has(v1_name):
            store.save_record(f"{self._key}.json", store.load_record(v1_name))
            store.discard(v1_name)
        return store.has(f"{self._key}.json") and (not self.keeps_tokens or store.has(_BY_TOKEN(self._key)))

    def result(self) -> dict[str, Any]:
        store = self.reference.store
        if not self.is_done():
            figures, by_token = divergence(self.trace, self.reference)
            if self.keeps_tokens:
                store.save_tensor(_BY_TOKEN(self._key), by_token)
            store.save_record(f"{self._key}.json", figures)
            if self.trace is not self.reference:
                self.trace.store.discard("")
        return store.load_record(f"{self._key}.json")

    def by_token(self) -> np.ndarray:
        return self.reference.store.load_tensor(_BY_TOKEN(self._key)).numpy()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
