"""vLLM's compiled kernels in plain torch, so that its CUDA wheel runs on a CPU.

Only arithmetic is replaced. Config parsing, parameters, weight loading, routing and the model classes stay vLLM's.
"""


def install():
    """vLLM calls this once in each of its processes."""
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    from vllm_torch_kernels import (
        attention,
        collectives,
        experts,
        linears,
        minimax_m3,
        quantized_experts,
        runner,
        vision,
    )

    for part in (runner, collectives, attention, experts, quantized_experts, linears, minimax_m3, vision):
        part.install()
