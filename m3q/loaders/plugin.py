"""The entry point. vLLM calls it in every process, for every model, so it imports next to nothing."""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from m3q.configs.quantization import MIXED
    from m3q.loaders.vllm_config import MixedConfig

    register_quantization_config(MIXED)(MixedConfig)
