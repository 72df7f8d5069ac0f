"""`--tasks kl`: stream both models over a text, a layer at a time, and measure how far they diverge."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock
from torch.overrides import TorchFunctionMode

from m3q.checkpoint.range_cache import check_capacity
from m3q.checkpoint.store import Store
from m3q.checkpoint.writer import require_disk
from m3q.configs.evaluation import KL, Backend, Evaluation
from m3q.configs.progress import Progress
from m3q.configs.stored import digest
from m3q.errors import CheckError, InputError
from m3q.eval.cache import cache_folder, cache_root, owns_v1_results
from m3q.eval.comparison import resampled_interval
from m3q.eval.models import EvalModel
from m3q.eval.tasks.graded import Metric
from m3q.eval.text import text_windows
from m3q.models.model import Model, is_finite
from m3q.models.ragged import RaggedModel, Run
from m3q.models.stream import compute_dtype

_WINDOW = {"cuda": 2048, "cpu": 512}
_TOKENS = {"cuda": 32_768, "cpu": 4096}
_TRACE = "trace"
SAMPLED_TOKENS = 1024  # of each layer's output; all of M3's would be 0.7 MB a token
_SAMPLE, _CHOICES, _HIDDEN = (f"{name}-{{}}.safetensors".format for name in ("sample", "choices", "hidden"))
_PRODUCTS = ("linear", "matmul", "scaled_dot_product_attention")
_LOGITS_AT_ONCE = 2**23
_LARGEST_LOSS = 700  # its exponential is still a float


@dataclass(frozen=True)
class KlTask:
    reference: EvalModel
    windows: torch.Tensor
    device: torch.device
    notes: list[str]
    text_name: str
    fresh: bool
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
        if odd := next(
            (each for each in candidates if each.index.architecture.shapes() != architecture.shapes()), None
        ):
            raise InputError(f"{odd.name} and {reference.name} differ in shape. Give its own original as --reference.")
        reach = architecture.indexer.reach if architecture.indexer else 0
        length = evaluation.seq_len or min(max(_WINDOW[device.type], 2 * reach), architecture.longest_context)
        if length > architecture.longest_context:
            raise InputError(f"--seq-len is {length:,}. The model takes {architecture.longest_context:,} at most.")
        count = evaluation.limit or max(_TOKENS[device.type] // length, 1)
        manifests = (each.manifest for each in candidates)
        seen = [manifest.calibration for manifest in manifests if manifest and manifest.calibration]
        windows = torch.tensor(
            text_windows(evaluation.text, reference.tokenizer, count, length, architecture.vocab_size, seen)
        )
        if windows.shape[1] < length and evaluation.seq_len:
            raise InputError(
                f"The text has {windows.numel():,} tokens, fewer than --seq-len {length}. Give a longer --text."
            )
        length, tokens = windows.shape[1], windows.numel()
        if len(windows) < (evaluation.limit or 0):
            notes.append(f"{KL}: the text fills only {len(windows)} of the {count} windows asked for.")
        if length <= reach:
            notes.append(f"{KL}: the indexer acts only past {reach:,} tokens, and the windows have {length:,}.")
        if evaluation.url or evaluation.reference_url or evaluation.backend is Backend.VLLM:
            notes.append(f"{KL}: it ran in torch, on the checkpoints' files, and says nothing about any server.")
        if evaluation.max_drop is not None and evaluation.kl_bound is None:
            notes.append(f"{KL}: beside other tasks, --max-drop does not gate it. --max-kl does.")
        name = _text_name(evaluation.text) if evaluation.text else "the built-in text"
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
        return cls(reference, windows, device, notes, name, evaluation.fresh, capacity)

    def run(self, candidates: Sequence[EvalModel], progress: Progress) -> list[dict[str, Any]]:
        dtype = compute_dtype(self.device)
        other = torch.float32 if dtype == torch.bfloat16 else torch.bfloat16
        progress.say(f"{KL}: {len(self.windows)} × {self.windows.shape[1]} tokens of {self.text_name}.")
        folder, found = self._folder(dtype), []
        with FileLock(folder / "lock"), ExitStack() as stack:  # a second run waits, and then finds the work done
            weights = cache(lambda model: stack.enter_context(model.opened(self.capacity)))
            reference = Trace(self.reference, weights, self.windows, self.device, dtype, Store(folder / _TRACE))
            if self.fresh:
                reference.store.discard("")
            noise = _Comparison(reference, self.reference, other)
            record("Reference", [reference] if noise.is_done() else [reference, noise.trace], progress)
            floor = noise.result()
            for number, each in enumerate(candidates, 1):
                comparison = _Comparison(reference, each, dtype)
                title = f"Candidate {number}" if candidates[1:] else "Candidate"
                record(title, [] if comparison.is_done() else [comparison.trace], progress)
                found.append(comparison.result())
        about: dict[str, Any] = {"text": self.text_name, "text_digest": digest(self.windows.tolist())}
        about["precision"] = {"compared": _name(dtype), "noise_floor": _name(other)}
        return [self._result(each, floor) | about for each in found]

    def _result(self, found: dict[str, Any], floor: dict[str, Any]) -> dict[str, Any]:
        by_window, (count, length) = found.pop("by_window"), self.windows.shape
        result = {"metric": "mean KL", "candidate": found["mean"], "reference": 0.0, "delta": found["mean"]}
        result |= {"interval": resampled_interval(Metric(fmean(by_window), by_window)), "higher_is_better": False}
        noise = {key: floor[key] for key in ("mean", "p99", "top1_agreement", "layers")}
        return result | {"samples": count, "seq_len": length, **found, "noise_floor": noise}

    def _folder(self, dtype: torch.dtype) -> Path:
        key = {"windows": digest(self.windows.tolist()), "device": self.device.type, "dtype": _name(dtype)}
        return cache_folder(self.reference, key, None if self.reference.may_round_activations else key)


@dataclass(frozen=True)
class _Comparison:
    """A model against the reference. The result is kept in the reference's store, and the model's trace is not."""

    reference: "Trace"
    model: EvalModel
    dtype: torch.dtype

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
        return store.has(f"{self._key}.json")

    def result(self) -> dict[str, Any]:
        if not self.is_done():
            self.reference.store.save_record(f"{self._key}.json", divergence(self.trace, self.reference))
            if self.trace is not self.reference:
                self.trace.store.discard("")
        return self.reference.store.load_record(f"{self._key}.json")


def _text_name(text: Path) -> str:
    """A file's or folder's own name, with no path, or a dataset's id."""
    return text.absolute().name if text.exists() or text.is_absolute() else str(text)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _ProductsInF32(TorchFunctionMode):
    """Emulates BF16 hardware, which sums in F32 and rounds once. It is ten times as fast as most CPUs' BF16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _PRODUCTS:
            return func(*args, **kwargs or {})

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        return func(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()}).to(args[0].dtype)


@dataclass(frozen=True)
class Trace:
    """One model's pass over the windows, left on disk so that any other can be compared with it."""

    model: EvalModel
    weights: Callable[[EvalModel], Model]  # called late, since a cached result needs none
    windows: torch.Tensor
    device: torch.device
    dtype: torch.dtype
    store: Store

    def layers_done(self) -> int:
        """The layer to go on from: all before it are in the store, undamaged, and so is its input."""
        layers = self.model.index.architecture.layers
        recorded = next((index for index in range(layers) if not self._has_layer(index)), layers)
        return next((index for index in range(recorded, 0, -1) if self.store.has(_HIDDEN(index))), 0)

    def run_from(self, start: int) -> Iterator[None]:
        """Run and store one layer at each step."""
        model, architecture = self._ragged(), self.model.index.architecture
        hidden = model.begin([Run(window) for window in self.windows.tolist()])
        if start:
            hidden = self.store.load_tensor(_HIDDEN(start), self.device)
        sampled = torch.randperm(len(hidden), generator=torch.Generator().manual_seed(0))[:SAMPLED_TOKENS]
        for index in range(start, architecture.layers):
            model.model.expect([index, index + 1], range(architecture.experts))
            layer = model.layer(index)
            with self._arithmetic():
                if dispatch := layer.run_without_experts(hidden):
                    layer.add_experts(hidden, dispatch)
                    self.store.save_tensor(_CHOICES(index), dispatch.choices.short())
            del layer, dispatch
            if not is_finite(hidden):
                raise CheckError(f"Layer {index} of {self.model.name} gives NaN or infinite values. Do not serve it.")
            self.store.save_tensor(_SAMPLE(index), hidden[sampled, 0])
            self.store.save_tensor(_HIDDEN(index + 1), hidden)
            self.store.discard(_HIDDEN(index))
            yield

    def _has_layer(self, index: int) -> bool:
        has_experts = index in self.model.index.architecture.moe_layers
        return self.store.has(_SAMPLE(index)) and (not has_experts or self.store.has(_CHOICES(index)))

    def _arithmetic(self) -> Any:
        return _ProductsInF32() if self.device.type == "cpu" and self.dtype != torch.float32 else nullcontext()

    def sample(self, layer: int) -> torch.Tensor:
        return self.store.load_tensor(_SAMPLE(layer)).float()

    def choices(self, layer: int) -> torch.Tensor | None:
        return self.store.load_tensor(_CHOICES(layer)) if self.store.has(_CHOICES(layer)) else None

    def logprobs(self, rows: int) -> Iterator[torch.Tensor]:
        """Yield the log-probabilities, for `rows` tokens at a time."""
        head = self._ragged().head()
        # A head in BF16 would round the logits to steps of 0.125, which is more than a good checkpoint loses.
        head = replace(head, norm=head.norm.float(), weight=head.weight.float())
        hidden = self.store.load_tensor(_HIDDEN(self.model.index.architecture.layers), self.device)
        return (head(piece.float()).log_softmax(-1) for piece in hidden[:, 0].split(rows))

    def _ragged(self) -> RaggedModel:
        return RaggedModel(self.weights(self.model), self.device, self.dtype)


def record(title: str, traces: Sequence[Trace], progress: Progress) -> None:
    """Complete some traces of one model. They advance together, so that each layer is fetched only once."""
    layers = traces[0].model.index.architecture.layers if traces else 0
    starts = [trace.layers_done() for trace in traces]
    if (first := min(starts, default=layers)) == layers:
        progress.say(f"{title}: cached.")
        return
    steps = [trace.run_from(start) for trace, start in zip(traces, starts, strict=True)]
    for index in progress.track(title, range(first, layers), layers):
        for start, step in zip(starts, steps, strict=True):
            if index >= start:
                next(step)


def divergence(candidate: Trace, reference: Trace) -> dict[str, Any]:
    """Measure how far one trace is from another. docs/eval.md describes each field."""
    windows, architecture = reference.windows, reference.model.index.architecture
    rows = max(_LOGITS_AT_ONCE // architecture.vocab_size, 1)
    following = windows.roll(-1, 1).to(reference.device).view(-1, 1).split(rows)
    table = torch.empty(windows.numel(), 4, dtype=torch.float64)
    for out, tokens, ours, theirs in zip(
        table.split(rows), following, candidate.logprobs(rows), reference.logprobs(rows), strict=True
    ):
        losses = (-logprobs.gather(1, tokens)[:, 0] for logprobs in (ours, theirs))
        agrees = ours.argmax(-1) == theirs.argmax(-1)
        out.copy_(torch.stack([(theirs.exp() * (theirs - ours)).sum(-1), agrees, *losses], dim=1))
    if not table.isfinite().all():
        raise CheckError(f"{candidate.model.name} or its reference gives NaN or infinite logits. Do not serve it.")

    kl, agreement, *by_model = table.T.unflatten(1, windows.shape)
    # A window's last token has no successor.
    perplexities = [math.exp(min(loss[:, :-1].mean().item(), _LARGEST_LOSS)) for loss in by_model]
    return {
        "mean": max(kl.mean().item(), 0.0),
        "p99": max(kl.flatten().quantile(0.99).item(), 0.0),
        "top1_agreement": agreement.mean().item(),
        "perplexity": dict(zip(("candidate", "reference"), perplexities, strict=True)),
        "by_window": kl.mean(1).tolist(),
        "layers": [_layer(candidate, reference, index) for index in range(architecture.layers)],
    }


def _layer(candidate: Trace, reference: Trace, index: int) -> dict[str, Any]:
    ours, theirs = candidate.sample(index), reference.sample(index)
    # Token by token, because a few tokens are a hundred times as long as the rest.
    error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)).mean().item()
    chosen, wanted, changed = candidate.choices(index), reference.choices(index), None
    if chosen is not None and wanted is not None:
        changed = 1 - (wanted[:, :, None] == chosen[:, None]).any(-1).double().mean().item()
    return {"layer": index, "output_error": error, "routing_changed": changed}
