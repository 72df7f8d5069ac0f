"""Estimate how long the `torch` back end will take on a CPU, by timing one layer on the real prompts."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from time import perf_counter

import torch

from m3q.eval.backends.held import HeldLayer
from m3q.eval.backends.local import MOST_RUNNING, Placement
from m3q.eval.conversation import ANSWER_TOKENS, Continuation, Prompt, Question
from m3q.models.model import Model
from m3q.models.ragged import History, RaggedModel, Run
from m3q.models.stream import compute_dtype

_TIMED_TOKENS = 768


def estimated_seconds(model: Model, placement: Placement, questions: Sequence[Question]) -> float:
    """It takes each reply to have `ANSWER_TOKENS`, or its budget if that is less."""
    ragged, layers = RaggedModel(model, placement.main, compute_dtype(placement.main)), model.architecture.layers
    prompts = [each for each in questions if isinstance(each, Prompt)]
    inputs = [each.tokens for each in prompts]
    inputs += dict.fromkeys(each.tokens[:-1] for each in questions if isinstance(each, Continuation))
    tokens = [token for each in inputs[:_TIMED_TOKENS] for token in each[-_TIMED_TOKENS:]][:_TIMED_TOKENS]
    history, index = History(), model.architecture.moe_layers[0]
    hidden = ragged.begin([Run(tokens, 0, history)])
    started, layer = perf_counter(), ragged.layer(index)
    run = HeldLayer(layer, placement.is_packed) if index in placement.held else layer
    seconds = (perf_counter() - started) * len(placement.held)  # to load them
    seconds += _timed(run, hidden) * layers * sum(map(len, inputs)) / len(tokens)
    if not prompts:
        return seconds

    # A step of generation: one token for each running reply. They borrow the keys and values of the pass above.
    batch = min(len(prompts), MOST_RUNNING[placement.main.type])
    position = min(round(fmean(len(each.tokens) for each in prompts)), len(tokens))
    hidden = ragged.begin([Run([tokens[-n % len(tokens)]], position, history) for n in range(batch)])
    step = _timed(run, hidden) * layers + _timed(ragged.head(), hidden[:, 0])
    return seconds + step * math.ceil(sum(min(each.max_tokens, ANSWER_TOKENS) for each in prompts) / batch)


def _timed(work: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> float:
    """Time the second of two calls, since the first also sets things up."""
    work(hidden.clone())
    started = perf_counter()
    work(hidden.clone())
    return perf_counter() - started
