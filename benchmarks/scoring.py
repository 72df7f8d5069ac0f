"""Score a quantized granite inside transformers' own whole model, so that m3q's layer streaming plays no part."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.fp4_peer import PlainRounding
from m3q.checkpoint.source import Source
from m3q.models.index import is_stack, split_name
from m3q.models.model import Model


class FinalHidden(NamedTuple):
    """What gives a model's logits, which would take far more memory."""

    hidden: torch.Tensor
    head: torch.Tensor  # a copy, since `swap_in` overwrites the model's


def load_source(name: str) -> Any:
    """The BF16 weights, computed in F32: BF16 is ten times slower on most CPUs."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager").eval()


@torch.no_grad()
def swap_in(model: Any, checkpoint: Path) -> None:
    """Overwrite every weight with the checkpoint's, decoded."""
    quantized = Model.load(Source.locate(str(checkpoint), any_format=True))
    for name, parameter in model.named_parameters():
        role = quantized.family.role_of(split_name(name)[0])
        if is_stack(role):
            for number, matrix in enumerate(parameter):
                matrix.copy_(quantized.weight(role._replace(expert=number)))
        else:
            parameter.copy_(quantized.weight(role))


@torch.no_grad()
def swap_in_plain_rounding(model: Any, target: str) -> None:
    """Overwrite every weight with the source's, the experts through compressed-tensors' rounding."""
    swap_in(model, Source.locate(model.name_or_path).folder)
    peer = PlainRounding(target)
    for stack in (parameter for parameter in model.parameters() if parameter.ndim == 3):
        for matrix in stack:
            matrix.copy_(peer.decompress(peer.compress(matrix.bfloat16())))


@torch.no_grad()
def final_hidden(model: Any, windows: torch.Tensor) -> FinalHidden:
    hidden = torch.cat([model.model(batch, use_cache=False).last_hidden_state for batch in windows.split(4)])
    return FinalHidden(hidden, model.lm_head.weight.clone())


@torch.no_grad()
def mean_kl(model: Any, reference: FinalHidden, candidate: FinalHidden) -> float:
    """KL(reference ‖ candidate) in nats a token, each through its own head."""
    by_window = []
    for window in range(len(reference.hidden)):
        logits = (each.hidden[window] @ each.head.T for each in (reference, candidate))
        expected, found = ((each / model.config.logits_scaling).log_softmax(-1) for each in logits)
        by_window.append((expected.exp() * (expected - found)).sum(-1).mean())
    return torch.stack(by_window).mean().item()
