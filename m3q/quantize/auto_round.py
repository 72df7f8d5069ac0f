"""`--engine auto-round`: Intel's library tunes each layer, on m3q's plan and between m3q's reader and writer.

It holds all of a layer's experts, and their tuning state, at once.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from m3q.configs.plan import UNQUANTIZED
from m3q.formats.base import Scheme
from m3q.formats.quantizer import Quantized
from m3q.models.layer import Expert, Layer
from m3q.models.roles import DOWN, GATE_UP, Kind, Role
from m3q.quantize.engine import LayerReport, LayerTask, weight_error

BATCH_WINDOWS = 8  # the library's default


def _linear(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


class UnfusedLayer(nn.Module):
    """A layer with an `nn.Linear` for every expert matrix, which is all that auto-round can tune."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.rest = layer.module
        experts = [expert for _, expert in layer.experts()]
        self.gate_up = nn.ModuleList(_linear(expert.gate_up) for expert in experts)
        self.down = nn.ModuleList(_linear(expert.down) for expert in experts)

    def linears(self) -> dict[Role, nn.Module]:
        routed = {
            Role(Kind.EXPERT, part, self.layer.index, number): linear
            for part, linears in ((GATE_UP, self.gate_up), (DOWN, self.down))
            for number, linear in enumerate(linears)
        }
        return self.layer.dense_linears | routed

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        with torch.autocast(hidden_states.device.type, enabled=False):  # it would route in BF16
            output, dispatch = self.layer.run_batch(hidden_states.to(self.layer.dtype))
        if dispatch is None:
            return output
        pieces = [
            down(self.layer.architecture.activation(gate_up(dispatch.inputs[chosen.tokens]))) * chosen.weights
            for gate_up, down, chosen in zip(self.gate_up, self.down, dispatch.assignments, strict=True)
        ]
        tokens = torch.cat([chosen.tokens for chosen in dispatch.assignments])
        return output.flatten(0, 1).index_add(0, tokens, torch.cat(pieces).to(output.dtype)).view_as(output)


class _OneLayerModel(nn.Module):
    def __init__(self, block: UnfusedLayer) -> None:
        from transformers import PreTrainedConfig

        super().__init__()
        self.config = PreTrainedConfig(architectures=[])  # blank, so that no family's special handling applies
        self.layers = nn.ModuleList([block])
        self.dtype, self.device = block.layer.dtype, block.layer.device


def tune_layer(task: LayerTask, hidden: torch.Tensor, reference: torch.Tensor, steps: int) -> LayerReport:
    """Tune a layer with auto-round, and advance `hidden` (the quantized model's) and `reference` (the source's)."""
    layer, block = task.layer, UnfusedLayer(task.layer)
    schemes = task.dense_schemes
    for number in range(len(block.down)):
        schemes |= task.expert_schemes(number)
    source_inputs = reference.to(layer.device, copy=True)
    reference.copy_(layer(source_inputs.clone()))  # before the library changes the weights
    if schemes:
        for role, weight in tune_block(block, schemes, source_inputs, hidden, steps, task.seed).items():
            task.emit(role, weight)

    dispatch = layer.run_without_experts(hidden)
    if dispatch is None:
        return LayerReport()
    report = LayerReport(tokens=dispatch.token_counts())
    for number, source in layer.experts():
        rounded = Expert(*(part[number].get_parameter("weight") for part in (block.gate_up, block.down)))
        layer.add_expert(hidden, dispatch, number, rounded)
        report.errors[number] = {"weight_error": weight_error(source, rounded)}
    return report


def tune_block(
    block: UnfusedLayer,
    schemes: Mapping[Role, Scheme],
    reference: torch.Tensor,
    quantized: torch.Tensor,
    steps: int,
    seed: int,
) -> dict[Role, Quantized]:
    """Tune the block on `quantized` inputs, to match its own original output on `reference` inputs."""
    from auto_round import AutoRound  # late, because it patches transformers

    model, device = _OneLayerModel(block), block.layer.device
    linears = {role: linear for role, linear in block.linears().items() if role in schemes}
    scheme_of = {linear: schemes[role] for role, linear in linears.items()}
    settings = {
        name: {"bits": scheme_of[module].bits, "group_size": scheme_of[module].group_size}
        if module in scheme_of
        else {"bits": UNQUANTIZED}
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }
    peer = AutoRound(
        model,
        tokenizer="",
        scheme="W4A16",
        layer_config=settings,
        to_quant_block_names=[["layers.0"]],
        iters=steps,
        batch_size=min(BATCH_WINDOWS, len(reference)),
        nsamples=len(reference),
        seqlen=reference.shape[1],
        device_map=str(device),
        amp=model.dtype != torch.float32,
        enable_torch_compile=device.type == "cuda",
        seed=seed,
    )
    calls: list[Any] = [(((window,), {}),) for window in reference.split(1)]
    with torch.enable_grad():
        peer.quantize_block(block, calls, list(quantized.split(1)), device=str(device), auto_offload=False)
    block.to(device)  # the library leaves it on the CPU
    return {role: _read_back(linear, schemes[role]) for role, linear in linears.items()}


def _read_back(linear: Any, scheme: Scheme) -> Quantized:
    """auto-round leaves the decoded weight in the module, with its scales beside it."""
    weight = linear.weight.detach()
    return scheme.format.round_at_scales(weight, linear.scale.to(weight.device).view(len(weight), -1), scheme)
