"""What vLLM's own model class for a family expects of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from m3q.formats.spec import Shape
from m3q.models.architecture import Config


@dataclass(frozen=True)
class Vision:
    prefixes: tuple[str, ...]
    official_name: Callable[[str], str]
    shapes: Callable[[Config], dict[str, Shape]]  # by official name
    text_scope: str  # what the text model's names begin with when there is a tower beside it
    text_only_class: str
    needed_fields: tuple[str, ...]  # as in `Serving`
    # All of the config outside the text model's part, in one spelling and with defaults for what it lacks.
    complete_config: Callable[[Config], dict[str, Any]]


@dataclass(frozen=True)
class Serving:
    model_class: str
    # The config in its official form and complete, from any form that transformers may have saved it in.
    official_config: Callable[[Config], dict[str, Any]] = dict
    # Fields, by dotted path, that must be as `official_config` has them: vLLM takes a default in silence.
    needed_fields: tuple[str, ...] = ()
    optional_fields: tuple[str, ...] = ()  # the same, where vLLM's default is right
    reads_block_fp8: bool = True
    block_name: str = "block_sparse_moe"  # under which vLLM looks up the experts' quantization
    asks_by_gate_and_up: bool = True  # otherwise vLLM looks up a dense MLP's quantization as `gate_up_proj` alone
    asks_about_routers: bool = False  # and would build one quantized if the config reached it
    reads_every_spelling: bool = False
    options: tuple[tuple[str, ...], ...] = ()  # of `vllm serve`: each a flag, and its value if it has one


def parser_options(tools: str, reasoning: str | None = None) -> tuple[tuple[str, ...], ...]:
    for_tools = ("--enable-auto-tool-choice",), ("--tool-call-parser", tools)
    return (("--reasoning-parser", reasoning), *for_tools) if reasoning else for_tools
