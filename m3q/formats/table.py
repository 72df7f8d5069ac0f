"""The table of formats. A new one needs its own file, and a place in `FORMATS`."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch

from m3q.errors import InputError
from m3q.formats.awq import Awq
from m3q.formats.base import STATIC_ZERO_POINT, Format, Scheme
from m3q.formats.exl3 import EXL3_FORMATS
from m3q.formats.fp8 import BlockFp8, Mxfp8
from m3q.formats.ggml import GGML_FORMATS
from m3q.formats.gptq import Gptq
from m3q.formats.kv_cache import CACHE_SUFFIXES
from m3q.formats.mxfp4 import Mxfp4, QuarkMxfp4
from m3q.formats.nvfp4 import ModelOptNvfp4, Nvfp4
from m3q.formats.pack_quantized import AffinePackQuantized, PackQuantized
from m3q.formats.plain import Plain
from m3q.formats.scaled import ScaledFp8, ScaledIntegers
from m3q.formats.trellis.format import Trellis

# In the order in which they are asked to claim a matrix. Tensor types decide, since a config names only one format.
FORMATS: tuple[Format, ...] = (
    Awq(),
    Gptq(),
    PackQuantized(),
    AffinePackQuantized(),
    Trellis(),
    Mxfp4(),
    QuarkMxfp4(),
    Nvfp4(),
    ModelOptNvfp4(),
    Mxfp8(),
    Mxfp8("weight_scale_inv"),  # as MiniMax names the scales
    ScaledFp8(),
    ScaledIntegers(),
    BlockFp8(),
    Plain(),
)
PLAIN = Plain().scheme()
INT = Gptq()  # the default for experts, and the format of dense matrices
SCALED_FP8 = ScaledFp8()  # what `fp8` declares when it names no block size
# By `quant_method`, those of other servers than vLLM, which only `inspect`, `eval` and `chat` read.
EXL3, GGUF = "exl3", "gguf"
OTHER_RUNTIMES: dict[str, tuple[Format, ...]] = {EXL3: EXL3_FORMATS, GGUF: tuple(GGML_FORMATS.values())}

WEIGHT_SUFFIXES = frozenset(suffix for each in chain(FORMATS, *OTHER_RUNTIMES.values()) for suffix in each.suffixes)
# These say how a server should round activations and caches. No weight's value depends on them.
INPUT_SUFFIXES = frozenset(each.input_scale_suffix for each in FORMATS if each.input_scale_suffix)
ACTIVATION_SUFFIXES = INPUT_SUFFIXES | CACHE_SUFFIXES | {STATIC_ZERO_POINT}


def formats_for(section: Mapping[str, Any]) -> tuple[Format, ...]:
    """The table, with the settings of a checkpoint's `quantization_config`."""
    if own := OTHER_RUNTIMES.get(str(section.get("quant_method"))):
        return (*own, PLAIN.format)
    return tuple(each.configured(section) for each in FORMATS)


def format_named(key: str, dialect: str | None = None) -> Format:
    """The one that m3q writes under this name, in that dialect if it has several."""
    named = [each for each in FORMATS if each.key == key]
    if not named:
        raise InputError(f"m3q knows no format {key!r:.40}. A newer release may: upgrade m3q.")
    return next((each for each in named if dialect in each.dialects), named[0])


def plugin_formats() -> dict[str, Format]:
    """By key, those that `quantize` writes and m3q's plugin serves: no dialect of stock vLLM declares them."""
    return {each.key: each for each in FORMATS if each.key and not each.dialects}


def plugin_suffixes() -> list[str]:
    """Of every part that the plugin takes: those of its own formats, and of the originals that it rounds on load."""
    formats = (*plugin_formats().values(), *(each for each in FORMATS if not each.is_coarse))
    return list(dict.fromkeys(suffix for each in formats for suffix in each.suffixes))


def suffix_in_file(suffix: str, dtype: torch.dtype) -> str:
    """Undo a renaming: vLLM's loader for M3 gives the scales of block FP8 the suffix of MXFP8's."""
    return "weight_scale_inv" if suffix == "weight_scale" and dtype.itemsize > 1 else suffix


def dialect_format(dialect: str) -> Format:
    """For a dialect that declares only one."""
    return next(each for each in FORMATS if dialect in each.dialects)


def compressed_tensors_scheme(name: str, weights: Mapping[str, Any]) -> Scheme | None:
    return next(filter(None, (each.from_compressed_tensors(name, weights) for each in FORMATS)), None)


def static_input_format(kind: str, bits: int) -> Format | None:
    """The one that rounds activations to this type of compressed-tensors, by one calibrated scale."""
    return SCALED_FP8 if (kind, bits) == ("float", 8) else ScaledIntegers().for_inputs(kind, bits, None)


def input_format(kind: str, bits: int, group_size: int | None) -> Format | None:
    """The one that rounds activations dynamically to this type of compressed-tensors."""
    return next(filter(None, (each.for_inputs(kind, bits, group_size) for each in FORMATS)), None)
