"""One step of the streamed backward pass: a layer's costs, and the gradient for the layer before it."""

import torch

from m3q.configs.measurement import LayerCosts
from m3q.configs.scheme import WIDTHS
from m3q.models.layer import Dispatch, Layer
from m3q.models.skeleton import Head
from m3q.tuning.costs import costs_by_width, group_sensitivity

_LOGIT_TOKENS = 512


def head_gradient(head: Head, window: torch.Tensor, seed: int) -> torch.Tensor:
    """A random gradient `g` such that a small change `d` of the hidden states costs a KL of `(g·d)² / 2` on average.

    The next-token loss would serve if the text were the model's own. This probe has the same covariance,
    `diag(p) - p pᵀ`, on any text, and has none of the rare huge values that unlikely tokens give.
    """
    generator = torch.Generator(window.device).manual_seed(seed)
    gradients = []
    for piece in window.flatten(0, -2).split(_LOGIT_TOKENS):
        with torch.enable_grad():
            logits = head(leaf := piece.detach().requires_grad_())
        odds = logits.detach().softmax(-1)
        probe = torch.empty_like(odds).random_(2, generator=generator).mul_(2).sub_(1).mul_(odds.sqrt())
        probe -= odds * probe.sum(-1, keepdim=True)
        gradients += torch.autograd.grad(logits, leaf, probe)
    return torch.cat(gradients).view_as(window)


def step_back(layer: Layer, hidden: torch.Tensor, gradient: torch.Tensor, group_size: int | None) -> LayerCosts | None:
    """Given the layer's input, turn the gradient at its output into that at its input, in place.

    With a group size, it also predicts what each expert would cost as integers.
    """
    costs, upstream = None, [gradient]
    if layer.has_experts and (dispatch := layer.run_without_experts(hidden.clone())):
        costs, by_inputs, by_weights = _through_experts(layer, dispatch, gradient.flatten(0, 1), group_size)
        upstream += [by_inputs.view_as(hidden), by_weights.view(*hidden.shape[:2], -1)]

    for batch, *given in zip(*map(layer.batches, [hidden, *upstream]), strict=True):
        with torch.enable_grad():
            output, routed = layer.run_batch(leaf := batch.detach().requires_grad_())
        outputs = [output, routed.inputs, routed.weights] if routed else [output]
        given_flat = [piece.view_as(value) for piece, value in zip(given, outputs, strict=True)]
        given[0].copy_(torch.autograd.grad(outputs, leaf, given_flat)[0])
    layer.team.fill(gradient)
    return costs


def _through_experts(
    layer: Layer, dispatch: Dispatch, gradient: torch.Tensor, group_size: int | None
) -> tuple[LayerCosts | None, torch.Tensor, torch.Tensor]:
    """The costs, and gradients for the inputs and routing weights. By hand: autograd would keep every expert."""
    by_inputs, by_weights = torch.zeros_like(dispatch.inputs), torch.zeros_like(dispatch.weights)
    costs = torch.zeros(2, dispatch.experts, len(WIDTHS), device=layer.device)
    for number, expert in layer.experts(layer.own_experts(dispatch)):
        sensitivities = [w.new_zeros(len(w), w.shape[1] // group_size).float() for w in expert] if group_size else []
        for tokens, slots, weights in dispatch.assignments[number].pieces():
            inputs, by_output, weights = dispatch.inputs[tokens], gradient[tokens], weights.to(layer.dtype)
            middle, slopes = layer.architecture.activation.with_slopes(inputs @ expert.gate_up.T)
            by_middle = by_output @ expert.down
            by_weights.view(-1)[slots] = (by_middle * middle).sum(-1, dtype=torch.float32)
            by_gate_up = slopes.mul_(by_middle.mul_(weights).unsqueeze(1)).flatten(1)
            by_inputs.index_add_(0, tokens, by_gate_up @ expert.gate_up)
            if group_size:
                sensitivities[0] += group_sensitivity(inputs, by_gate_up, group_size)
                sensitivities[1] += group_sensitivity(middle * weights, by_output, group_size)
        if group_size:
            costs[:, number] = torch.stack([costs_by_width(*pair) for pair in zip(expert, sensitivities, strict=True)])

    for total in (costs, by_inputs, by_weights):
        layer.team.add_up(total)
    gate_up, down = (costs / len(gradient)).tolist()
    return LayerCosts(dispatch.token_counts(), gate_up, down) if group_size else None, by_inputs, by_weights
