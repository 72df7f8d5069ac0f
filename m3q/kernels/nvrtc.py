"""Compile CUDA C++ at run time, and launch it on torch's current stream. No CUDA toolkit need be installed."""

import ctypes
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

Argument = torch.Tensor | int | float | None
HOPPER = (9, 0)
_FREE_SHARED_BYTES = 40 << 10  # a kernel may have 48 KiB without asking, with its static ones
_FOLDER = Path(__file__).parent


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None


def compile_cubin(name: str, defines: Mapping[str, int], capability: tuple[int, int]) -> bytes:
    """For a file in this folder. It needs no GPU."""
    target = "sm_90a" if capability == HOPPER else "sm_{}{}".format(*capability)  # with its own instructions
    options = ["--std=c++17", "-default-device", f"--gpu-architecture={target}", f"--include-path={_FOLDER}"]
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


@lru_cache(maxsize=1024)
def _launch_config(grid: tuple[int, int], threads: int, shared: int, overlaps: bool, stream: int) -> Any:
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, driver.CUstream(stream)
    config.attrs, config.numAttrs = [overlap], int(overlaps)
    return config


class Library:
    """Compiled kernels, for one GPU."""

    def __init__(self, cubin: bytes, capability: tuple[int, int]) -> None:
        self._can_overlap = capability >= HOPPER
        self._cubin = cubin  # the driver reads it when each kernel is first used
        self._handle = _checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
        self._kernels: dict[str, Any] = {}

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        *arguments: Argument,
        shared: int = 0,
        overlaps: bool = False,
    ) -> None:
        """Tensors and None go as pointers, and numbers in 32 bits. Above 40 KiB, `shared` must not change.

        With `overlaps`, the kernel may start before the last one ends, and must wait for it as `overlap.cuh` says.
        """
        if name not in self._kernels:
            kernel = _checked(driver.cuLibraryGetKernel(self._handle, name.encode()))
            if shared > _FREE_SHARED_BYTES:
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
        config = _launch_config(
            grid, threads, shared, overlaps and self._can_overlap, torch.cuda.current_stream().cuda_stream
        )
        _checked(driver.cuLaunchKernelEx(config, self._kernels[name], (values, types), 0))


@cache
def library(name: str, device: torch.device, dtype: torch.dtype, **defines: int) -> Library:
    capability = torch.cuda.get_device_capability(device)
    return Library(compile_cubin(name, {"BF16": dtype == torch.bfloat16, **defines}, capability), capability)
