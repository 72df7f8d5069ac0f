"""Choose the device and the tuner's kernels for it, and find out now whether it can do the work."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

import psutil
import torch

from m3q.configs.progress import Progress
from m3q.configs.recipe import torchrun_place
from m3q.errors import InputError
from m3q.kernels import tuning_torch
from m3q.models.activation import Activation
from m3q.models.stream import compute_dtype

_FIRST_WITH_BF16 = (8, 0)
_NARROWEST_FOR_BF16 = 512  # a CPU compiles a BF16 kernel for each new shape
CUDA_OVERHEAD = 2**30  # the context and the libraries' code, which torch's allocator does not count
_TRITON_KERNELS = "m3q.kernels.tuning_triton"


def choose_device(name: str, earlier_type: str | None, progress: Progress) -> torch.device:
    """Resolve `--device`. `earlier_type` is that of an unfinished run in the output folder."""
    if name == "auto" and earlier_type == "cuda" and not torch.cuda.is_available():
        raise InputError("The unfinished run here used a GPU, and none is visible now. Check the driver.")
    device = named_device(name)
    if device.type == "cuda" and (failure := triton_failure(device)):
        progress.say(f"Triton does not work here ({failure}), so tuning uses plain torch, which is much slower.")
    return device


def named_device(name: str) -> torch.device:
    """Check the device, and make it the current one."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Every expert has another number of tokens, and fixed segments lose a quarter of the memory to that.
        # The setting stays out of the environment: a vLLM that inherits it fails in its all-reduce.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    device = require_visible(name)
    if device.type == "cpu":
        return device
    if torch.cuda.get_device_capability(device) < _FIRST_WITH_BF16:
        raise InputError(f"{torch.cuda.get_device_name(device)} has no BF16. Use a newer GPU, or --device cpu.")
    torch.cuda.set_device(device)  # Triton launches on the current one
    return device


def require_visible(name: str) -> torch.device:
    """Refuse a device that is absent, without taking any of its memory."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if name == "auto":
        kind, number = "cuda", str(place.local_rank if (place := torchrun_place()) else 0)
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"--device is {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device is cuda:{number or 0}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            "Check the driver and that torch is a CUDA build, or use --device cpu."
        )
    return torch.device("cuda", int(number or 0))


def tuning_dtype(device: torch.device, hidden_size: int) -> torch.dtype:
    """BF16 as on a GPU, where a CPU has instructions for it and the products are wide enough to gain."""
    is_faster = torch.cpu._is_avx512_bf16_supported() and hidden_size >= _NARROWEST_FOR_BF16
    return torch.bfloat16 if is_faster else compute_dtype(device)


def usable_memory(device: torch.device, cap: int | None) -> int:
    """Return the bytes that this process may take on the device, within `--max-memory`."""
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, cap or sys.maxsize)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(free, max(cap - CUDA_OVERHEAD, 0) if cap else free)


@contextmanager
def limited_memory(device: torch.device, cap: int | None) -> Iterator[None]:
    """Enforce `--max-memory`. On a GPU, going over it is an out-of-memory error."""
    with ExitStack() as stack:
        if cap and device.type == "cuda":
            share = usable_memory(device, cap) / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        yield


@cache
def triton_failure(device: torch.device) -> str | None:
    """Why Triton cannot run on this GPU. It needs a C compiler, which slim containers lack."""
    try:
        import_module(_TRITON_KERNELS).activate(torch.ones(1, 2, device=device), Activation())
    except Exception as error:  # compilers fail in many ways
        return f"{type(error).__name__}: {error}"
    return None


def kernels_for(device: torch.device) -> ModuleType:
    return import_module(_TRITON_KERNELS) if device.type == "cuda" and not triton_failure(device) else tuning_torch
