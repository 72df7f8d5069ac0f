"""The vLLM plugin, and the command that starts vLLM. Only `plugin`, `vllm_config` and `vllm_methods` import it."""
