"""The weighted sum of routed experts, and its use for unquantized weights."""

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from vllm_torch_kernels.release import replace

ACTIVATIONS = (MoEActivation.SILU, MoEActivation.SWIGLUOAI_UNINTERLEAVE)


def _activate(gate, up, moe):
    if moe.activation == MoEActivation.SILU:
        return torch.nn.functional.silu(gate) * up
    assert moe.activation in ACTIVATIONS, moe.activation
    gate, up = gate.clamp(max=moe.swiglu_limit), up.clamp(-moe.swiglu_limit, moe.swiglu_limit)
    return gate * (moe.swiglu_alpha * gate).sigmoid() * (up + moe.swiglu_beta)


def mix_experts(moe, tokens, gate_ups, downs, shares, choices, expert_map):
    """Returns the sum, and the largest input that any down projection saw."""
    if expert_map is not None:
        choices = expert_map[choices.long()]  # -1 for the experts of other ranks
    total, peak = torch.zeros_like(tokens, dtype=torch.float32), 0.0
    for expert in choices[choices >= 0].unique().tolist():
        rows, ranks = (choices == expert).nonzero(as_tuple=True)
        inner = _activate(*(tokens[rows].float() @ gate_ups[expert].float().T).chunk(2, -1), moe)
        total[rows] += shares[rows, ranks, None] * (inner @ downs[expert].float().T)
        peak = max(peak, inner.abs().max().item())
    return total.to(tokens.dtype), peak


def _apply_unquantized(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    output.copy_(mix_experts(self.moe_config, hidden_states, w1, w2, topk_weights, topk_ids, expert_map)[0])


def _allow_ungrouped_sigmoid_routing():
    """0.33's CPU router has sigmoid scores only for groups of experts. One group of them all is the same thing."""
    construct = CPURouter.__init__

    def with_one_group(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        if self.scoring_func == "sigmoid" and not self.use_grouped_topk:
            self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1

    replace(CPURouter, __init__=with_one_group)


def install():
    _allow_ungrouped_sigmoid_routing()
    replace(
        CPUUnquantizedExperts,
        _supports_activation=staticmethod(ACTIVATIONS.__contains__),
        process_weights_after_loading=lambda self, layer: None,
        apply=_apply_unquantized,
    )
