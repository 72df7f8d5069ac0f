"""Where the installed vLLM keeps things."""

from importlib import import_module
from importlib.util import find_spec

cpu_ops = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")


def replace(owner, **replacements):
    """A name that vLLM no longer has would otherwise be replaced in silence, to no effect."""
    for name, replacement in replacements.items():
        getattr(owner, name)
        setattr(owner, name, replacement)
