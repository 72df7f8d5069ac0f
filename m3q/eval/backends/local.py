"""The `torch` back end: the model in this process, as much of it in memory as fits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch

from m3q.errors import CheckError
from m3q.eval.backends.held import HeldLayer
from m3q.eval.backends.placement import Placement
from m3q.eval.questions import Continuation, Likelihood
from m3q.models.model import Model, is_finite
from m3q.models.ragged import RaggedModel, Run
from m3q.models.skeleton import Head
from m3q.models.stream import compute_dtype

LOGIT_ROWS = 256
_HELD_PASS_TOKENS = 4096
_STREAMED_PASS_NUMBERS = {"cuda": 2**31, "cpu": 2**25}  # in the activations; each pass reads the whole model


class LocalModel:
    def __init__(self, model: Model, placement: Placement) -> None:
        self.placement, self._held = placement, dict[int, HeldLayer]()
        self._ragged = RaggedModel(model, placement.main, compute_dtype(placement.main))

    @cached_property
    def _head(self) -> Head:
        return self._ragged.head()

    def final_hidden(self, runs: Sequence[Run]) -> list[torch.Tensor]:
        """`[tokens, hidden]` for each run."""
        hidden, placement = self._ragged.begin(runs), self.placement
        for index in range(self._ragged.model.architecture.layers):
            device = placement.held.get(index, placement.main)
            with _made_current(device):
                if index in placement.held and index not in self._held:
                    self._held[index] = HeldLayer(self._ragged.layer(index, device), placement.is_packed)
                hidden = (self._held.get(index) or self._ragged.layer(index))(hidden.to(device))
        return list(hidden[:, 0].to(placement.main).split([len(run.tokens) for run in runs]))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if not is_finite(logits := self._head(hidden)):
            folder = self._ragged.model.checkpoint.folder
            raise CheckError(f"{folder} gives NaN or infinite logits. Do not serve it; `m3q verify` may say why.")
        return logits

    def score(self, continuations: Sequence[Continuation]) -> Iterator[tuple[Continuation, Likelihood]]:
        # The options of a multiple-choice question often differ only in their last token, which is never run.
        by_input = defaultdict(list)
        for continuation in continuations:
            by_input[continuation.tokens[:-1]].append(continuation)
        for inputs in self._passes(list(by_input)):
            for tokens, hidden in zip(inputs, self.final_hidden([Run(tokens) for tokens in inputs]), strict=True):
                yield from ((each, self._likelihood(each, hidden)) for each in by_input[tokens])

    def _passes(self, inputs: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        streamed = _STREAMED_PASS_NUMBERS[self.placement.main.type] // self._ragged.model.architecture.hidden_size
        most, taken, count = streamed if self.placement.streamed_bytes else _HELD_PASS_TOKENS, [], 0
        for tokens in inputs:
            taken.append(tokens)
            if (count := count + len(tokens)) >= most:
                yield taken
                taken, count = [], 0
        if taken:
            yield taken

    def _likelihood(self, continuation: Continuation, hidden: torch.Tensor) -> Likelihood:
        first, total, is_greedy = len(hidden) - continuation.scored, 0.0, True
        wanted = torch.tensor(continuation.tokens[first + 1 :], dtype=torch.int64, device=hidden.device)
        for rows, tokens in zip(hidden[first:].split(LOGIT_ROWS), wanted.split(LOGIT_ROWS), strict=True):
            logprobs = self.logits(rows).log_softmax(-1)
            total += logprobs.gather(1, tokens[:, None]).sum().item()
            is_greedy &= torch.equal(logprobs.argmax(-1), tokens)
        return Likelihood(total, is_greedy)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    """The kernels launch on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
