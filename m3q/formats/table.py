"""The storage formats that m3q reads."""

from collections.abc import Mapping
from typing import Any

from m3q.configs.scheme import Number, Scheme
from m3q.errors import InputError
from m3q.formats import mxfp4, nvfp4
from m3q.formats.block_fp8 import BlockFp8
from m3q.formats.fp4 import Scaling
from m3q.formats.gptq import Gptq
from m3q.formats.mxfp8 import Mxfp8
from m3q.formats.pack_quantized import PackQuantized
from m3q.formats.plain import Plain
from m3q.formats.spec import Storage

CODE_SUFFIXES = frozenset({"weight", "weight_packed", "qweight"})
SCALE_SUFFIXES = frozenset({"weight_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale", "scales"})
WEIGHT_SUFFIXES = CODE_SUFFIXES | SCALE_SUFFIXES | {"qzeros", "g_idx", "weight_shape"}
# These say how a server should round activations and caches. No weight's value depends on them.
INPUT_SUFFIXES = frozenset({"input_scale", "input_global_scale"})
CACHE_SUFFIXES = frozenset({"k_scale", "v_scale"})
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
    return (Gptq(), PackQuantized(), *four_bit, Mxfp8(), block_fp8, Plain())
