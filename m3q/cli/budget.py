"""The flags of a budget, which `plan` and `quantize` share."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from m3q.configs.budget import DEFAULT_CONTEXT, DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, Budget, Mix
from m3q.configs.paths import user_path
from m3q.configs.serve import Cache
from m3q.configs.units import parse_count, parse_size

_budget, _serving, _widths = (partial(Option, rich_help_panel=name) for name in ("Budget", "With --gpus", "Widths"))

Bits = Annotated[float | None, _budget(help="Ceiling on the mean width of routed experts, scales not counted: 2 to 8.")]
Size = Annotated[str | None, _budget(help="Ceiling on the checkpoint's size, such as 170GB or 160GiB.")]
GpusFlag = Annotated[str | None, _budget(help="What is to serve it: 2x96GB, 2xRTX-PRO-6000, 1xH200, or auto.")]
PlanFlag = Annotated[Path | None, _budget(help="A plan file, with a budget, pinned widths or all of them.")]
Context = Annotated[str | None, _serving(help="Tokens in a request, such as 40k.", show_default=str(DEFAULT_CONTEXT))]
Concurrency = Annotated[int, _serving(help="Requests of that length at once.")]
CacheFlag = Annotated[Cache, _serving(help="The type of the KV cache.")]
IndexerCache = Annotated[Cache | None, _serving(help="The type of M3's indexer cache.", show_default="as --cache")]
Utilization = Annotated[float, _serving(help="The share of each GPU's memory that vLLM may use.")]
Vision = Annotated[bool, _serving("--vision", help="Leave room for M3's vision tower.")]
DenseBits = Annotated[
    int | None,
    _widths(help="For attention, shared experts and dense MLPs; 16 leaves them.", show_default=str(DEFAULT_DENSE_BITS)),
]
GroupSize = Annotated[
    int | None, _widths(help="Inputs that share a scale: 32, 64 or 128.", show_default=str(DEFAULT_GROUP_SIZE))
]
MixFlag = Annotated[Mix, _widths(help="Choose widths for each expert, or one for each layer.")]


def budget_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """From a command's arguments, which are named as `Budget`'s fields are."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "size": partial(parse_size, flag="--size"),
        "context": partial(parse_count, flag="--context"),
        "plan": user_path,
    }
    values = {field.name: given[field.name] for field in fields(Budget)}
    return values | {name: parse(values[name]) for name, parse in parsers.items() if values[name] is not None}
