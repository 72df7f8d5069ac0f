"""The `vllm serve` command for a checkpoint, on the GPUs at hand."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from m3q.checkpoint.reader import read_config
from m3q.checkpoint.source import Source
from m3q.configs.auto_round import AUTO_ROUND, MIXED
from m3q.configs.serve import Cache
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.formats.spec import TensorSpec
from m3q.loaders.preflight import servable_inventory
from m3q.loaders.served_model import SETTINGS_KEY, ServedModel
from m3q.models.architecture import Architecture, section, size_field
from m3q.models.inventory import Inventory, quantization_section
from m3q.models.roles import DENSE_KINDS, DOWN, Kind
from m3q.models.table import served_family

_TIGHT = 0.8  # of the GPUs' memory in weights. vLLM uses about 0.9 in all, so this leaves the caches a tenth.
_FIRST_WITH_FP8 = (8, 9)
_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-dp": "--data-parallel-size"}
_SHORT_FLAGS |= {"-ep": "--enable-expert-parallel", "-q": "--quantization", "-ac": "--attention-config"}
_PARALLEL_SIZES = {"--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"}

Option = tuple[str, ...]  # a flag, and its value if it has one


@dataclass(frozen=True)
class Gpus:
    count: int
    total_bytes: int | None = None
    has_fp8: bool = False

    @classmethod
    def find(cls, count: int | None) -> "Gpus":
        """`count` may be more than are here, for a command that is to run elsewhere."""
        visible = torch.cuda.device_count()
        if not visible or (count or 0) > visible:
            return cls(count or 1)
        cards = [torch.cuda.get_device_properties(number) for number in range(count or visible)]
        has_fp8 = all((card.major, card.minor) >= _FIRST_WITH_FP8 for card in cards)
        return cls(len(cards), len(cards) * min(card.total_memory for card in cards), has_fp8)


def serve_command(
    name: str, gpus: Gpus, cache: Cache, rounding: Mapping[str, Any], passed: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The command, and notes on it. `rounding` has the settings for rounding on load. What is `passed` wins."""
    source = Source.locate(name)
    config, specs = read_config(source.folder), source.specs()
    family = served_family(config)
    architecture, inventory = family.architecture(config), servable_inventory(name, config, specs)
    size, notes = sum(spec.nbytes for spec in specs.values()), []
    options: list[Option] = [("--host", "127.0.0.1")]
    has_plugin = bool(rounding) or quantization_section(config).get("quant_method") in (AUTO_ROUND, MIXED)
    if rounding:
        size += _change_by_rounding(ServedModel.of(config, rounding), inventory, specs)
        options += [("--quantization", MIXED), ("--additional-config", json.dumps({SETTINGS_KEY: rounding}))]
        notes.append("This is plain rounding, to try the size. `m3q quantize` loses much less at the same size.")
    if source.revision:
        options.append(("--revision", source.revision))

    given = _given_options(passed)
    if rounding and any(flag.startswith("--additional-config") for flag in given):
        raise InputError(
            f'--additional-config would replace the widths. Put "{SETTINGS_KEY}": {json.dumps(rounding)} in it.'
        )
    if sizes := [int(given[flag]) for flag in _PARALLEL_SIZES if given.get(flag, "").isdecimal()]:
        gpus = replace(gpus, total_bytes=gpus.total_bytes and gpus.total_bytes // gpus.count * math.prod(sizes))
    else:
        options += _parallel(config, architecture, inventory, gpus.count, has_plugin)
    if gpus.total_bytes and size > gpus.total_bytes:
        notes.append(f"{size_text(size)} of weights will not fit in {size_text(gpus.total_bytes)} of GPU memory.")
    if cache is Cache.AUTO and gpus.has_fp8 and gpus.total_bytes and size > _TIGHT * gpus.total_bytes:
        cache = Cache.FP8
        notes.append("The weights leave little room, so the caches are FP8. --cache bf16 keeps them exact.")
    if cache is Cache.FP8:
        options.append(("--kv-cache-dtype", "fp8"))
        if any(role.kind is Kind.INDEXER for role in inventory.weights):
            options.append(("--attention-config.indexer_kv_dtype", "fp8"))
    has_tower = any(role.kind is Kind.VISION for role in inventory.passengers.values())
    options += family.serve_options(has_tower)
    words = [
        word
        for option in options
        if not {_flag(option[0]), option[0].partition(".")[0]} & given.keys()
        for word in option
    ]
    return ["vllm", "serve", source.name, *words, *passed], notes


def _given_options(passed: Sequence[str]) -> dict[str, str]:
    """Each flag, with what follows it."""
    pairs = zip(passed, [*passed[1:], ""], strict=False)
    return {_flag(word): word.partition("=")[2] or after for word, after in pairs if word.startswith("-")}


def _flag(word: str) -> str:
    """The option that a word sets, however it is spelled. A dotted one sets a single field."""
    flag, dot, field = word.partition("=")[0].replace("_", "-").replace("--no-", "--", 1).partition(".")
    return _SHORT_FLAGS.get(flag, flag) + dot + field


def _change_by_rounding(model: ServedModel, inventory: Inventory, specs: Mapping[str, TensorSpec]) -> int:
    kinds = DENSE_KINDS | {Kind.EXPERT}
    before = (
        name for role, stored in inventory.weights.items() if role.kind in kinds for name in stored.tensors.values()
    )
    after = sum(
        math.prod(matrix.shape) * (matrix.scheme.bits / 8 + (2 / group if (group := matrix.scheme.group_size) else 0))
        for role, matrix in model.matrices.items()
        if role.kind in kinds
    )
    return round(after) - sum(specs[name].nbytes for name in before)


def _parallel(
    config: Mapping[str, Any], architecture: Architecture, inventory: Inventory, count: int, has_plugin: bool
) -> list[Option]:
    """As much tensor parallelism as the shapes allow, and a pipeline for the rest."""
    text = section(config, "text_config", config)
    heads = size_field(text, "num_attention_heads")
    kv_heads = size_field(text, "num_key_value_heads", heads)
    split = [(role, stored) for role, stored in inventory.weights.items() if role.part in ("o", DOWN)]

    def cuts_no_group(ranks: int, routed: bool) -> bool:
        weights = (stored for role, stored in split if (role.kind is Kind.EXPERT) == routed)
        return all(not stored.shape[-1] % (ranks * (stored.scheme.group_size or 1)) for stored in weights)

    def works(ranks: int) -> bool:
        shares_heads = not heads % ranks and not (kv_heads % ranks and ranks % kv_heads)
        return not count % ranks and shares_heads and (ranks == 1 or cuts_no_group(ranks, routed=False))

    tensor = max(filter(works, range(1, count + 1)))
    options: list[Option] = [("--tensor-parallel-size", str(tensor))] if tensor > 1 else []
    options += [("--pipeline-parallel-size", str(count // tensor))] if count > tensor else []
    # The plugin can split experts unevenly, but whole experts are then faster.
    is_uneven = architecture.expert_width % (128 * tensor) if has_plugin else not cuts_no_group(tensor, routed=True)
    return options + ([("--enable-expert-parallel",)] if tensor > 1 and is_uneven else [])
