"""How far one trace is from another."""

import math
from typing import Any

import torch

from m3q.errors import CheckError
from m3q.eval.kl.trace import Trace

_LOGITS_AT_ONCE = 2**23
_LARGEST_LOSS = 700  # its exponential is still a float


def divergence(candidate: Trace, reference: Trace) -> dict[str, Any]:
    """docs/eval.md describes each field."""
    windows, architecture = reference.windows, reference.subject.survey.architecture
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
        raise CheckError(f"{candidate.subject.name} or its reference gives NaN or infinite logits. Do not serve it.")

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
