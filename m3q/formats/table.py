"""The storage formats that m3q reads."""

from collections.abc import Mapping
from typing import Any

from m3q.formats import nvfp4
from m3q.formats.block_fp8 import BlockFp8
from m3q.formats.gptq import Gptq
from m3q.formats.mxfp8 import Mxfp8
from m3q.formats.plain import Plain
from m3q.formats.spec import Storage

WEIGHT_SUFFIXES = frozenset(
    {"weight", "weight_scale_inv", "weight_scale", "weight_scale_2", "weight_packed", "weight_global_scale"}
    | {"qweight", "qzeros", "scales"}
)
# These say how a server should round activations and caches. No weight's value depends on them.
ACTIVATION_SUFFIXES = frozenset({"input_scale", "input_global_scale", "k_scale", "v_scale"})


def storages(quantization_config: Mapping[str, Any]) -> tuple[Storage, ...]:
    """The formats, in the order in which to ask them. Tensor types decide: configs name only one format."""
    match quantization_config.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            block_fp8 = BlockFp8(rows, columns)
        case _:
            block_fp8 = BlockFp8()
    return (Gptq(), nvfp4.COMPRESSED_TENSORS, nvfp4.MODELOPT, Mxfp8(), block_fp8, Plain())
