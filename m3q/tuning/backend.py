"""Choose between the two implementations of the tuner's inner loops."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from m3q.models.activation import Activation
from m3q.tuning import torch_kernels

_TRITON_KERNELS = "m3q.tuning.triton_kernels"


@cache
def triton_failure(device: torch.device) -> str | None:
    """Why Triton cannot run on this GPU. It needs a C compiler, which slim containers lack."""
    try:
        import_module(_TRITON_KERNELS).activate(torch.ones(1, 2, device=device), Activation())
    except Exception as error:  # compilers fail in many ways
        return f"{type(error).__name__}: {error}"
    return None


def kernels_for(device: torch.device) -> ModuleType:
    return import_module(_TRITON_KERNELS) if device.type == "cuda" and not triton_failure(device) else torch_kernels
