"""Choose between the two implementations of the tuner's inner loops."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from m3q.tuning import torch_kernels


def kernels_for(device: torch.device) -> ModuleType:
    if device.type == "cuda" and find_spec("triton"):
        return import_module("m3q.tuning.triton_kernels")
    return torch_kernels
