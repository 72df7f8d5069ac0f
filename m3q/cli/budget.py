"""The flags of a budget, which `plan` and `quantize` share."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from m3q.configs.budget import DEFAULT_CONTEXT, DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, Mix
from m3q.configs.gpus import DEFAULT_UTILIZATION
from m3q.configs.serve import Cache

_budget, _serving, _widths = (partial(Option, rich_help_panel=name) for name in ("Budget", "With --gpus", "Widths"))


Bits = Annotated[float | None, _budget(help="Ceiling on the mean width of routed experts, scales not counted: 2 to 8.")]
Size = Annotated[str | None, _budget(help="Ceiling on the checkpoint's size, such as 170GB or 160GiB.")]
GpusFlag = Annotated[str | None, _budget(help="What is to serve it: 2x96GB, 2xRTX-PRO-6000, 1xH200, or auto.")]
PlanFlag = Annotated[Path | None, _budget(help="A plan file, with a budget, pinned widths or all of them.")]
Context = Annotated[str | None, _serving(help="Tokens in a request, such as 40k.", show_default=str(DEFAULT_CONTEXT))]
Concurrency = Annotated[int | None, _serving(help="Requests of that length at once.", show_default="1")]
CacheFlag = Annotated[Cache | None, _serving(help="The type of the KV cache.", show_default="bf16")]
IndexerCache = Annotated[Cache | None, _serving(help="The type of M3's indexer cache.", show_default="as --cache")]
Utilization = Annotated[
    float | None,
    _serving(help="The share of each GPU's memory that vLLM may use.", show_default=str(DEFAULT_UTILIZATION)),
]
Vision = Annotated[bool, _serving("--vision", help="Leave room for M3's vision tower.")]
DenseBits = Annotated[
    int | None,
    _widths(help="For attention, shared experts and dense MLPs; 16 leaves them.", show_default=str(DEFAULT_DENSE_BITS)),
]
GroupSize = Annotated[
    int | None, _widths(help="Inputs that share a scale: 32, 64 or 128.", show_default=str(DEFAULT_GROUP_SIZE))
]
MixFlag = Annotated[
    Mix | None, _widths(help="Choose widths for each expert, or one for each layer.", show_default="expert")
]
