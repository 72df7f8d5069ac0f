"""A model's dimensions and the weights that they call for, from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from m3q.errors import InputError
from m3q.formats.spec import Shape
from m3q.models.activation import Activation
from m3q.models.indexer import Indexer
from m3q.models.roles import DOWN, GATE, UP, Kind, Role

# Well above MiniMax's 62 layers and 256 experts; they keep a damaged config from exhausting memory.
_LIMITS = {
    "num_hidden_layers": 512,
    "num_local_experts": 1024,
    "num_attention_heads": 1024,
    "head_dim": 4096,
    "vocab_size": 2**22,
    "max_position_embeddings": 2**30,
}
# A size, and another that cannot be larger.
_PARTS = {
    "num_local_experts": "num_experts_per_tok",
    "head_dim": "rotary_dim",
    "num_attention_heads": "num_key_value_heads",
}
_MAX_WIDTH = 2**18  # for every other size
_MAX_EXPERTS = 2**16  # in all layers together


@dataclass(frozen=True)
class Architecture:
    hidden_size: int
    vocab_size: int
    layers: int
    moe_layers: tuple[int, ...]
    heads: int
    kv_heads: int
    experts: int
    expert_width: int
    activation: Activation
    layer_shapes: Mapping[Role, Shape]  # every weight inside the layers, routed experts apart
    tied_head: bool
    longest_context: int
    indexer: Indexer | None = None
    routed_gain: float = 1.0  # what the weighted sum of experts is multiplied by on its way to the residual
    logit_divisor: float = 1.0

    def __post_init__(self) -> None:
        if len(self.moe_layers) * self.experts > _MAX_EXPERTS:
            raise InputError(
                f"config.json has {len(self.moe_layers)} layers of {self.experts} experts (num_local_experts), "
                f"more than the limit of {_MAX_EXPERTS:,} in all. Restore the model's own config."
            )

    @property
    def layer_expert_weights(self) -> int:
        return self.experts * 3 * self.expert_width * self.hidden_size

    @property
    def expert_weights(self) -> int:
        return len(self.moe_layers) * self.layer_expert_weights

    def cached_numbers(self, layer: int) -> tuple[int, int]:
        """How many a token leaves in the layer's key-value cache, and in its indexer's."""
        keys, index_keys = (
            self.layer_shapes.get(Role(kind, "k", layer), (0,)) for kind in (Kind.ATTENTION, Kind.INDEXER)
        )
        return 2 * keys[0], index_keys[0]

    @cached_property
    def other_shapes(self) -> dict[Role, Shape]:
        """Every weight that the text model needs, routed experts apart."""
        table = (self.vocab_size, self.hidden_size)
        shapes: dict[Role, Shape] = {Role(Kind.EMBEDDING): table, Role(Kind.NORM, "final"): table[1:]}
        return shapes | ({} if self.tied_head else {Role(Kind.HEAD): table}) | dict(self.layer_shapes)

    def shapes(self) -> dict[Role, Shape]:
        """Every weight that the text model needs, with gate, up and each expert on their own."""
        shapes = dict(self.other_shapes)
        for layer in self.moe_layers:
            for expert in range(self.experts):
                shapes |= mlp_shapes(Kind.EXPERT, layer, self.hidden_size, self.expert_width, expert)
        return shapes


def mlp_shapes(kind: Kind, layer: int, hidden: int, width: int, expert: int | None = None) -> dict[Role, Shape]:
    shapes = {GATE: (width, hidden), UP: (width, hidden), DOWN: (hidden, width)}
    return {Role(kind, part, layer, expert): shape for part, shape in shapes.items()}


def attention_shapes(layer: int, hidden: int, query_size: int, key_size: int) -> dict[Role, Shape]:
    """The four projections, and the two norms that every layer has."""
    return {
        Role(Kind.NORM, "input", layer): (hidden,),
        Role(Kind.ATTENTION, "q", layer): (query_size, hidden),
        Role(Kind.ATTENTION, "k", layer): (key_size, hidden),
        Role(Kind.ATTENTION, "v", layer): (key_size, hidden),
        Role(Kind.ATTENTION, "o", layer): (hidden, query_size),
        Role(Kind.NORM, "post_attention", layer): (hidden,),
    }


def section(config: Mapping[str, Any], key: str, default: Mapping[str, Any]) -> Mapping[str, Any]:
    found = config.get(key) or default
    if not isinstance(found, Mapping):
        raise InputError(f"config.json needs an object for {key}. Restore the model's own config.")
    return found


def size_field(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value, limit = default if config.get(key) is None else config[key], _LIMITS.get(key, _MAX_WIDTH)
    if type(value) is not int or not 0 < value <= limit:
        raise InputError(
            f"config.json needs a positive whole number up to {limit} for {key}, and has {value!r:.40}. "
            "Restore the model's own config."
        )
    if (part := _PARTS.get(key)) and size_field(config, part, value) > value:
        raise InputError(f"config.json has {part} {config[part]}, but {key} {value}. Restore the model's own config.")
    return value


def number_field(config: Mapping[str, Any], key: str, default: float) -> float:
    value = config.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < 1e30:
        raise InputError(
            f"config.json needs a positive number for {key}, and has {value!r:.40}. Restore the model's own config."
        )
    return float(value)


def require_silu(config: Mapping[str, Any]) -> None:
    if (name := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise InputError(f"config.json has hidden_act {name!r:.40}, and m3q runs this family with silu only.")
