"""One model's pass over the windows, a layer at a time, left on disk so that any other can be held against it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from m3q.checkpoint.work import Store
from m3q.configs.progress import Progress
from m3q.errors import CheckError
from m3q.eval.subjects import Subject
from m3q.models.model import is_finite
from m3q.models.ragged import RaggedModel, Run

SAMPLED_TOKENS = 1024  # of each layer's output; all of M3's would be 0.7 MB a token
_SAMPLE, _CHOICES, _HIDDEN = (f"{name}-{{}}.safetensors".format for name in ("sample", "choices", "hidden"))
_PRODUCTS = ("linear", "matmul", "scaled_dot_product_attention")


class _ProductsInF32(TorchFunctionMode):
    """What BF16 hardware does, summing in F32 and rounding once, and ten times as fast as most CPUs' own way."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _PRODUCTS:
            return func(*args, **kwargs or {})

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        return func(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()}).to(args[0].dtype)


@dataclass(frozen=True)
class Trace:
    subject: Subject
    windows: torch.Tensor
    device: torch.device
    dtype: torch.dtype
    store: Store

    def record(self, title: str, progress: Progress) -> None:
        """It goes on from the last layer that is in the store."""
        layers = self.subject.survey.architecture.layers
        start = max((index for index in range(layers + 1) if self.store.has(_HIDDEN(index))), default=0)
        if start == layers:
            progress.say(f"{title}: cached.")
            return
        model = self._ragged()
        hidden = model.begin([Run(window) for window in self.windows.tolist()])
        if start:
            hidden = self.store.load_tensor(_HIDDEN(start), self.device)
        sampled = torch.randperm(len(hidden), generator=torch.Generator().manual_seed(0))[:SAMPLED_TOKENS]
        for index in progress.track(title, range(start, layers), layers):
            layer = model.layer(index)
            with self._arithmetic():
                if dispatch := layer.run_without_experts(hidden):
                    layer.add_experts(hidden, dispatch)
                    self.store.save_tensor(_CHOICES(index), dispatch.choices.short())
            del layer, dispatch
            if not is_finite(hidden):
                raise CheckError(f"Layer {index} of {self.subject.name} gives NaN or infinite values. Do not serve it.")
            self.store.save_tensor(_SAMPLE(index), hidden[sampled, 0])
            self.store.save_tensor(_HIDDEN(index + 1), hidden)
            self.store.discard(_HIDDEN(index))

    def _arithmetic(self) -> Any:
        return _ProductsInF32() if self.device.type == "cpu" and self.dtype != torch.float32 else nullcontext()

    def sample(self, layer: int) -> torch.Tensor:
        return self.store.load_tensor(_SAMPLE(layer)).float()

    def choices(self, layer: int) -> torch.Tensor | None:
        return self.store.load_tensor(_CHOICES(layer)) if self.store.has(_CHOICES(layer)) else None

    def logprobs(self, rows: int) -> Iterator[torch.Tensor]:
        """For so many tokens at a time."""
        head = self._ragged().head()
        # A head in BF16 would round the logits to steps of 0.125, which is more than a good checkpoint loses.
        head = replace(head, norm=head.norm.float(), weight=head.weight.float())
        hidden = self.store.load_tensor(_HIDDEN(self.subject.survey.architecture.layers), self.device)
        return (head(piece.float()).log_softmax(-1) for piece in hidden[:, 0].split(rows))

    def _ragged(self) -> RaggedModel:
        return RaggedModel(self.subject.model, self.device, self.dtype)
