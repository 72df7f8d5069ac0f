"""Refuse a run that cannot finish, from headers and settings alone, before any weight is read."""

import shutil
from pathlib import Path

import psutil
import torch

from m3q.configs.scheme import GROUP_SIZES
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.gptq import Gptq
from m3q.models.architecture import Architecture
from m3q.models.model import Model
from m3q.models.stream import compute_dtype
from m3q.quantize.output import Output
from m3q.tuning.m3q_engine import BYTES_PER_GROUP_ELEMENT, experts_at_once


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError(f"--device is {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device is {name}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            "Check the driver and that torch is a CUDA build, or use --device cpu."
        )
    torch.cuda.set_device(device := torch.device("cuda", int(number or 0)))  # Triton launches on the current one
    return device


def require_apart(source: Path, output: Path) -> None:
    if output.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{output} is the source, or inside it, and m3q never writes there. Choose another -o.")


def require_quantizable(model: Model) -> None:
    if not model.architecture.moe_layers:
        raise InputError("config.json describes no layer with experts, so --bits has nothing to act on.")
    for weight in model.inventory.weights.values():
        if isinstance(weight.storage, Gptq):
            raise InputError(
                f"{weight.module} is already packed as integers, and rounding twice adds the errors up. "
                "Quantize the original checkpoint."
            )


def require_packable(output: Output) -> None:
    for role, ((rows, columns), scheme) in output.packed.items():
        if rows % 32 or columns % scheme.group_size:
            smaller = [size for size in GROUP_SIZES if not columns % size and not rows % 32]
            way_out = f"Use --group-size {smaller[-1]}." if smaller else "Both sides must be multiples of 32."
            raise InputError(
                f"{output.model.module_name(role)} is {rows} × {columns}, which does not pack in groups of "
                f"{scheme.group_size}. {way_out}"
            )


def require_disk(folder: Path, needed: int, what: str) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if needed > free:
        raise InputError(
            f"{what} needs {size_text(needed)} more in {folder}, and {size_text(free)} is free. "
            "Free some space, or use another disk. Finished layers are kept."
        )


def activation_bytes(architecture: Architecture, tokens: int, device: torch.device) -> int:
    return tokens * architecture.hidden_size * compute_dtype(device).itemsize


def disk_needed(output: Output, device: torch.device, measured_tokens: int, carried_tokens: int) -> int:
    """The peak, which comes either while measuring or as the last layer is written."""
    architecture = output.model.architecture
    metrics = len(architecture.moe_layers) * architecture.hidden_size**2 * 4 if measured_tokens else 0
    measuring = (architecture.layers + 2) * activation_bytes(architecture, measured_tokens, device)
    tuning = output.total_bytes + 2 * activation_bytes(architecture, carried_tokens, device)
    return metrics + max(measuring + output.shard_bytes(None), tuning)


def require_memory(architecture: Architecture, device: torch.device, tokens: int, holds_layer: bool) -> None:
    """An estimate. `holds_layer` is for auto-round, which keeps about 18 bytes for each weight of a layer."""
    hidden, width = architecture.hidden_size, architecture.expert_width
    group = min(experts_at_once(hidden, width), architecture.experts) * max(hidden, 2 * width) ** 2
    tuner = architecture.experts * 3 * hidden * width * 18 if holds_layer else group * BYTES_PER_GROUP_ELEMENT
    needed = (5 if holds_layer else 4) * activation_bytes(architecture, tokens, device) + tuner
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if device.type == "cuda":
        free += torch.cuda.memory_reserved(device)
    if needed > free:
        way_out = "--engine m3q" if holds_layer else "fewer --samples"
        raise InputError(
            f"This run needs about {size_text(needed)} of memory on {device}, and {size_text(free)} is free. "
            f"Stop other jobs, or use {way_out}."
        )
