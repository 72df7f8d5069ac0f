"""The storage formats that m3q reads."""

from collections.abc import Mapping
from typing import Any

from m3q.configs.scheme import Number, Scheme
from m3q.errors import InputError
from m3q.formats import mxfp4, mxfp8, nvfp4
from m3q.formats.block_fp8 import BlockFp8
from m3q.formats.fp4 import Scaling
from m3q.formats.gptq import Gptq
from m3q.formats.pack_quantized import PackQuantized
from m3q.formats.plain import Plain
from m3q.formats.spec import Storage

CODE_SUFFIXES = frozenset({"weight", "weight_packed", "qweight"})
SCALE_SUFFIXES = frozenset({"weight_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale", "scales"})
WEIGHT_SUFFIXES = CODE_SUFFIXES | SCALE_SUFFIXES | {"qzeros", "g_idx", "weight_shape"}
# These say how a server should round activations and caches. No weight's value depends on them.
INPUT_SUFFIXES = frozenset({"input_scale", "input_global_scale"})
# Attention's own scales, each with the projection that the inventory files it under.
CACHE_PROJECTIONS = {
    "q_scale": "q_proj",
    "k_scale": "k_proj",
    "v_scale": "v_proj",
    "kv_scale": "k_proj",
    "prob_scale": "v_proj",
    "prob_output_scale": "v_proj",
}
CACHE_SUFFIXES = frozenset(CACHE_PROJECTIONS)
ACTIVATION_SUFFIXES = INPUT_SUFFIXES | CACHE_SUFFIXES

_FP4_SCALINGS = {Number.NVFP4: nvfp4.SCALING, Number.MXFP4: mxfp4.SCALING}


def fp4_scaling(scheme: Scheme) -> Scaling | None:
    return _FP4_SCALINGS.get(scheme.number)


def storages(quantization_config: Mapping[str, Any]) -> tuple[Storage, ...]:
    """The formats, in the order in which to ask them. Tensor types decide: configs name only one format."""
    # These have GPTQ's names and shapes, with other zero points or another order of codes.
    packing, revision = (quantization_config.get(key) for key in ("packing_format", "checkpoint_format"))
    if (isinstance(packing, str) and "gptq" not in packing) or revision == "gptq_v2":
        raise InputError(
            f"config.json says that the weights are packed as {packing or revision}, which m3q does not read. "
            "Export them as auto_round:auto_gptq, or start from the unquantized model."
        )
    match quantization_config.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            block_fp8 = BlockFp8(rows, columns)
        case _:
            block_fp8 = BlockFp8()
    four_bit = mxfp4.Mxfp4(), nvfp4.COMPRESSED_TENSORS, nvfp4.MODELOPT
    eight_bit: tuple[Storage, ...] = *map(mxfp8.Mxfp8, mxfp8.SCALE_SUFFIXES), block_fp8
    return (Gptq(_declared_symmetry(quantization_config)), PackQuantized(), *four_bit, *eight_bit, Plain())


def _declared_symmetry(section: Mapping[str, Any]) -> bool | None:
    """None if the config does not say, or if its rules for single modules disagree."""
    tables = (table for key in ("dynamic", "extra_config") if isinstance(table := section.get(key), Mapping))
    entries = [section, *(entry for table in tables for entry in table.values() if isinstance(entry, Mapping))]
    said = {bool(entry["sym"]) for entry in entries if "sym" in entry}
    return said.pop() if len(said) == 1 else None
