"""A model's pass over a text, stored a layer at a time, and how far one such pass is from another."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from m3q.checkpoint.store import Store
from m3q.configs.progress import Progress
from m3q.errors import CheckError
from m3q.eval.models import EvalModel
from m3q.eval.text import ScoredText
from m3q.models.model import Model, is_finite
from m3q.models.ragged import RaggedModel, Run

SAMPLED_TOKENS = 1024  # of each layer's output; all of M3's would be 0.7 MB a token
_SAMPLE, _CHOICES, _HIDDEN = (f"{name}-{{}}.safetensors".format for name in ("sample", "choices", "hidden"))
_PRODUCTS = ("linear", "matmul", "scaled_dot_product_attention")
_LOGITS_AT_ONCE = 2**23
_LARGEST_LOSS = 700  # its exponential is still a float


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
    text: ScoredText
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
        hidden = model.begin([Run(window) for window in self.text.windows])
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


def divergence(candidate: Trace, reference: Trace) -> tuple[dict[str, Any], torch.Tensor]:
    """Measure how far one trace is from another: the fields that docs/eval.md describes, and each token's KL."""
    text, architecture = reference.text, reference.model.index.architecture
    ids = torch.tensor([token for window in text.windows for token in window])
    rows = max(_LOGITS_AT_ONCE // architecture.vocab_size, 1)
    following = ids.roll(-1).to(reference.device).view(-1, 1).split(rows)
    table = torch.empty(len(ids), 4, dtype=torch.float64)
    for out, tokens, ours, theirs in zip(
        table.split(rows), following, candidate.logprobs(rows), reference.logprobs(rows), strict=True
    ):
        losses = (-logprobs.gather(1, tokens)[:, 0] for logprobs in (ours, theirs))
        agrees = ours.argmax(-1) == theirs.argmax(-1)
        out.copy_(torch.stack([(theirs.exp() * (theirs - ours)).sum(-1), agrees, *losses], dim=1))
    if not table.isfinite().all():
        raise CheckError(f"{candidate.model.name} or its reference gives NaN or infinite logits. Do not serve it.")

    kl, agreement, *by_model = table.T
    has_successor = torch.from_numpy(text.has_successor)
    perplexities = [math.exp(min(loss[has_successor].mean().item(), _LARGEST_LOSS)) for loss in by_model]
    figures = {
        "mean": max(kl.mean().item(), 0.0),
        "p99": max(kl.quantile(0.99).item(), 0.0),
        "top1_agreement": agreement.mean().item(),
        "perplexity": dict(zip(("candidate", "reference"), perplexities, strict=True)),
        "by_window": [window.mean().item() for window in kl.split(text.lengths)],
        "layers": [_layer(candidate, reference, index) for index in range(architecture.layers)],
    }
    return figures, kl.contiguous()


def _layer(candidate: Trace, reference: Trace, index: int) -> dict[str, Any]:
    ours, theirs = candidate.sample(index), reference.sample(index)
    # Token by token, because a few tokens are a hundred times as long as the rest.
    error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)).mean().item()
    chosen, wanted, changed = candidate.choices(index), reference.choices(index), None
    # Pruning numbers the experts anew, and nothing records which were kept.
    has_same_experts = candidate.model.index.architecture.experts == reference.model.index.architecture.experts
    if has_same_experts and chosen is not None and wanted is not None:
        changed = 1 - (wanted[:, :, None] == chosen[:, None]).any(-1).double().mean().item()
    return {"layer": index, "output_error": error, "routing_changed": changed}
