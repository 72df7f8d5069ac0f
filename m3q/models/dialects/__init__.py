"""The kinds of `quantization_config`: how to write each, and what vLLM makes of it."""
