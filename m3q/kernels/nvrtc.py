"""Compile CUDA C++ at run time, and launch it on torch's current stream. No CUDA toolkit need be installed."""

import ctypes
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

Argument = torch.Tensor | int | float | None
HOPPER = (9, 0)
_FOLDER = Path(__file__).parent


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None


def compile_cubin(name: str, defines: Mapping[str, int], capability: tuple[int, int]) -> bytes:
    """For a file in this folder. It needs no GPU."""
    target = "sm_90a" if capability == HOPPER else "sm_{}{}".format(*capability)  # with its own instructions
    options = ["--std=c++17", f"--gpu-architecture={target}", f"--include-path={_FOLDER}"]
    options += [f"-D{key}={value:d}" for key, value in defines.items()]
    program = _checked(nvrtc.nvrtcCreateProgram((_FOLDER / name).read_bytes(), name.encode(), 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)


class Library:
    """Compiled kernels, for one GPU."""

    def __init__(self, cubin: bytes) -> None:
        self._cubin = cubin  # the driver reads it when each kernel is first used
        self._handle = _checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
        self._kernels: dict[str, Any] = {}

    def launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: Argument, shared: int = 0) -> None:
        """Tensors and None go as pointers, and numbers in 32 bits. A kernel's `shared` bytes must not change."""
        if name not in self._kernels:
            kernel = _checked(driver.cuLibraryGetKernel(self._handle, name.encode()))
            if shared:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuKernelSetAttribute(limit, shared, kernel, _checked(driver.cuCtxGetDevice())))
            self._kernels[name] = driver.CUfunction(int(kernel))
        values = tuple(
            value if isinstance(value, int | float) else 0 if value is None else value.data_ptr() for value in arguments
        )
        types = tuple(
            ctypes.c_int if isinstance(value, int) else ctypes.c_float if isinstance(value, float) else ctypes.c_void_p
            for value in arguments
        )
        stream = torch.cuda.current_stream().cuda_stream
        _checked(
            driver.cuLaunchKernel(self._kernels[name], *grid, 1, threads, 1, 1, shared, stream, (values, types), 0)
        )


@cache
def library(name: str, device: torch.device, dtype: torch.dtype, **defines: int) -> Library:
    capability = torch.cuda.get_device_capability(device)
    return Library(compile_cubin(name, {"BF16": dtype == torch.bfloat16, **defines}, capability))
