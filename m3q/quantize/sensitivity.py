"""The measuring pass: what rounding each expert would cost, and each layer's output Hessian.

It runs forward with each layer's input set aside on disk, then backward, and resumes by layer. Rounding errors act as
independent noise, so an error `e` in weight `[o, i]` costs a KL of `e² / 2 * Σ_tokens gradient[o]² * input[i]²`.
Nothing is fitted to the tokens, so nothing overfits them.
"""

from dataclasses import asdict

import torch

from m3q.checkpoint.store import Store
from m3q.configs.measurement import LayerCosts
from m3q.configs.progress import Progress
from m3q.distributed.store import SharedStore
from m3q.formats.base import Scheme
from m3q.models.architecture import Architecture
from m3q.models.layer import Dispatch, Layer, require_finite_output
from m3q.models.stream import Head, StreamedModel
from m3q.quantize.device import kernels_for
from m3q.quantize.hessian import damped, direction_gram, product

_INPUT = "measure/passing/input-{}.safetensors".format
_GRADIENT = "measure/passing/gradient-{}.safetensors".format  # at the layer's input
_COSTS = "measure/costs-{}.json".format
_HESSIAN = "measure/metric-{}.safetensors".format
_LOGIT_TOKENS = 512

Costs = dict[int, LayerCosts]  # by layer


def measure(
    stream: StreamedModel,
    windows: torch.Tensor,
    scheme: Scheme | None,
    seed: int,
    store: SharedStore,
    progress: Progress,
) -> Costs:
    """Leave the output Hessians in the store, and return the costs at each bit width of `scheme`'s format, if any."""
    architecture = stream.model.architecture
    first, end = architecture.moe_layers[0], architecture.layers
    done = store.ask(lambda work: _measured_from(work, architecture, with_costs=bool(scheme)))
    if done > first:
        reached = store.ask(lambda work: next((n for n in range(done, end + 1) if work.has(_GRADIENT(n))), None))
        hidden = _forward(stream, windows, end + 1 if reached is None else reached, store, progress)
        if hidden is not None:
            with store.writer() as later:
                later(Store.save_tensor, _GRADIENT(end), _through_head(stream, hidden, seed))
        del hidden
        _backward(stream, end if reached is None else reached, scheme, store, progress)
    store.ask(lambda work: work.discard("measure/passing"))
    layers = architecture.moe_layers if scheme else ()
    return store.ask(lambda work: {index: LayerCosts(**work.load_record(_COSTS(index))) for index in layers})


def is_measured(store: Store, architecture: Architecture) -> bool:
    return _measured_from(store, architecture, with_costs=False) == architecture.moe_layers[0]


def _measured_from(store: Store, architecture: Architecture, *, with_costs: bool) -> int:
    """The lowest layer from which on all results are there and undamaged."""
    for index in reversed(range(architecture.moe_layers[0], architecture.layers)):
        has_costs = not with_costs or index not in architecture.moe_layers or store.has(_COSTS(index))
        if not has_costs or not store.has(_HESSIAN(index)):
            return index + 1
    return architecture.moe_layers[0]


def hessian_names(architecture: Architecture) -> list[str]:
    return list(map(_HESSIAN, range(architecture.moe_layers[0], architecture.layers)))


def cost_names(architecture: Architecture) -> list[str]:
    return list(map(_COSTS, architecture.moe_layers))


def output_hessian(store: SharedStore, layer: int, device: torch.device) -> torch.Tensor:
    """Load a layer's output Hessian, `[hidden, hidden]`."""
    return store.load_tensor(_HESSIAN(layer), device)


def _forward(
    stream: StreamedModel, windows: torch.Tensor, count: int, store: SharedStore, progress: Progress
) -> torch.Tensor | None:
    """Save the inputs of the first `count` layers. The head counts as a layer, and its input is returned instead."""
    layers = stream.model.architecture.layers
    saved = store.ask(lambda work: [index for index in range(min(count, layers)) if work.has(_INPUT(index))])
    if not (
        missing := [index for index in range(stream.model.architecture.moe_layers[0], count) if index not in saved]
    ):
        return None
    start = max((index for index in saved if index < missing[0]), default=0)
    hidden = store.load_tensor(_INPUT(start), stream.device) if start else stream.embed(windows)
    with store.writer() as later:
        for index in progress.track("Measuring, forward", range(start, min(missing[-1] + 1, layers)), layers):
            if index not in saved:
                later(Store.save_tensor, _INPUT(index), store.copy_to_write(hidden))
            require_finite_output(stream.layer(index)(hidden), index)
    return hidden if count > layers else None


def _through_head(stream: StreamedModel, hidden: torch.Tensor, seed: int) -> torch.Tensor:
    """Turn the last hidden states into their gradient, in place.

    Each window has its own seed, so the number of ranks does not matter.
    """
    head = stream.head()
    for number in range(len(hidden))[stream.ranks.rows(len(hidden))]:
        hidden[number] = head_gradient(head, hidden[number], hash((seed, number)) % 2**63)
    return stream.ranks.all_gather_rows(hidden)


def _backward(
    stream: StreamedModel, reached: int, scheme: Scheme | None, store: SharedStore, progress: Progress
) -> None:
    first, layers, ranks = stream.model.architecture.moe_layers[0], stream.model.architecture.layers, stream.ranks
    gradient = store.load_tensor(_GRADIENT(reached), stream.device)
    # Fewer tokens give a noisier Hessian, which is then trusted less.
    damping = 0.6 * (gradient.shape[-1] / gradient.shape[:2].numel()) ** 0.5

    def commit(
        work: Store, index: int, hessian: torch.Tensor, costs: LayerCosts | None, passed_on: torch.Tensor
    ) -> None:
        if costs:
            work.save_record(_COSTS(index), asdict(costs))
        work.save_tensor(_HESSIAN(index), hessian)
        if index > first:
            work.save_tensor(_GRADIENT(index), passed_on)
        work.discard(_GRADIENT(index + 1))
        work.discard(_INPUT(index))

    with store.writer() as later:
        for index in progress.track("Measuring, backward", range(reached - 1, first - 1, -1), layers - first):
            hessian = damped(ranks.all_reduce(direction_gram(ranks.own(gradient).flatten(0, 1))), damping).cpu()
            layer = stream.layer(index, then=index - 1)
            costs = step_back(layer, store.load_tensor(_INPUT(index), stream.device), gradient, scheme)
            require_finite_output(gradient, index)
            later(commit, index, hessian, costs, store.copy_to_write(gradient))


def head_gradient(head: Head, window: torch.Tensor, seed: int) -> torch.Tensor:
    """Draw a gradient `g` such that a small change `d` of the hidden states costs a KL of `(g·d)² / 2` on average.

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


def step_back(layer: Layer, hidden: torch.Tensor, gradient: torch.Tensor, scheme: Scheme | None) -> LayerCosts | None:
    """Given the layer's input, turn the gradient at its output into that at its input, in place.

    With a scheme, it also predicts what each expert would cost in its format.
    """
    costs, upstream = None, [gradient]
    if layer.has_experts and (dispatch := layer.run_without_experts(hidden.clone())):
        costs, grad_inputs, grad_weights = _through_experts(layer, dispatch, gradient.flatten(0, 1), scheme)
        upstream += [grad_inputs.view_as(hidden), grad_weights.view(*hidden.shape[:2], -1)]

    for batch, *given in zip(*map(layer.batches, [hidden, *upstream]), strict=True):
        with torch.enable_grad():
            output, routed = layer.run_batch(leaf := batch.detach().requires_grad_())
        outputs = [output, routed.inputs, routed.weights] if routed else [output]
        given_flat = [piece.view_as(value) for piece, value in zip(given, outputs, strict=True)]
        given[0].copy_(torch.autograd.grad(outputs, leaf, given_flat)[0])
    layer.ranks.all_gather_rows(gradient)
    return costs


def _through_experts(
    layer: Layer, dispatch: Dispatch, gradient: torch.Tensor, scheme: Scheme | None
) -> tuple[LayerCosts | None, torch.Tensor, torch.Tensor]:
    """The costs, and gradients for the inputs and routing weights. By hand: autograd would keep every expert."""
    grad_inputs, grad_weights = torch.zeros_like(dispatch.inputs), torch.zeros_like(dispatch.weights)
    costs = torch.zeros(2, dispatch.experts, len(scheme.format.bit_widths) if scheme else 1, device=layer.device)
    for number, expert in layer.experts(layer.own_experts(dispatch)):
        sensitivities = [w.new_zeros(len(w), _groups(w, scheme)).float() for w in expert] if scheme else []
        for tokens, slots, weights in dispatch.assignments[number].pieces():
            inputs, grad_output, weights = dispatch.inputs[tokens], gradient[tokens], weights.to(layer.dtype)
            intermediate, slopes = layer.architecture.activation.with_slopes(inputs @ expert.gate_up.T)
            grad_intermediate = grad_output @ expert.down
            grad_weights.view(-1)[slots] = (grad_intermediate * intermediate).sum(-1, dtype=torch.float32)
            grad_gate_up = slopes.mul_(grad_intermediate.mul_(weights).unsqueeze(1)).flatten(1)
            grad_inputs.index_add_(0, tokens, grad_gate_up @ expert.gate_up)
            if scheme:
                sensitivities[0] += group_sensitivity(inputs, grad_gate_up, scheme.group_size)
                sensitivities[1] += group_sensitivity(intermediate * weights, grad_output, scheme.group_size)
        if scheme:
            pairs, kernels = zip(expert, sensitivities, strict=True), kernels_for(layer.device)
            costs[:, number] = torch.stack([scheme.format.expected_errors(*pair, kernels) for pair in pairs])

    for total in (costs, grad_inputs, grad_weights):
        layer.ranks.all_reduce(total)
    gate_up, down = (costs / len(gradient)).tolist()
    return LayerCosts(dispatch.token_counts(), gate_up, down) if scheme else None, grad_inputs, grad_weights


def _groups(weight: torch.Tensor, scheme: Scheme) -> int:
    """The groups in a row. In a format that has none, the row counts as one."""
    return weight.shape[1] // scheme.group_size if scheme.group_size else 1


def group_sensitivity(inputs: torch.Tensor, gradients: torch.Tensor, group_size: int) -> torch.Tensor:
    """F32 `[out, groups]`: the KL, summed over these tokens, of noise of variance one in a group of weights."""
    energy = inputs.square().unflatten(1, (-1, group_size or inputs.shape[1])).sum(-1)
    return product(gradients.square(), energy) / 2
