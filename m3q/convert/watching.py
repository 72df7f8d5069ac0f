"""What an FP4 conversion measures on the calibration tokens as they pass: input ranges, and changed routing."""

import torch

from m3q.formats import nvfp4
from m3q.models.activation import Activation
from m3q.models.layer import Dispatch, Expert, Layer
from m3q.models.roles import DOWN, GATE_UP

_OTHER_TOKENS = 1024
_ROUTING_TOKENS = 32768


def input_scales(dispatch: Dispatch, number: int, expert: Expert, activation: Activation) -> dict[str, torch.Tensor]:
    """NVFP4's input scale for an expert's gate+up, and for its down.

    Too small a scale clips, and too large a one costs nothing until it is thousands of times too large. So an
    expert's range is taken over tokens that did not choose it as well, which also gives one that none chose a range.
    """
    inputs = dispatch.inputs
    others = torch.arange(0, len(inputs), max(len(inputs) // _OTHER_TOKENS, 1), device=inputs.device)
    samples = [others, *(chosen.tokens for chosen in dispatch.assignments[number].pieces())]
    scales = [nvfp4.global_scale(activation(inputs[tokens] @ expert.gate_up.T)) for tokens in samples]
    return {GATE_UP: nvfp4.global_scale(dispatch.peak), DOWN: torch.stack(scales).max()}


def round_router(layer: Layer, hidden: torch.Tensor) -> dict[str, int]:
    """Round the layer's router weight to BF16, and count the choices that change on the first windows."""
    windows = hidden[: max(_ROUTING_TOKENS // hidden.shape[1], 1)]
    before = layer.run_without_experts(windows.clone())
    weight = layer.router.get_parameter("weight")
    weight.copy_(weight.bfloat16())
    after = layer.run_without_experts(windows.clone())
    assert before and after
    kept = (before.choices.unsqueeze(2) == after.choices.unsqueeze(1)).any(2)
    return {"routing_choices": kept.numel(), "routing_changed": int((~kept).sum())}
