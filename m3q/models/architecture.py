"""A model's dimensions and the weights that they call for, from its config alone."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from m3q.errors import InputError
from m3q.formats.base import Shape
from m3q.models.activation import Activation
from m3q.models.indexer import Indexer
from m3q.models.roles import DOWN, GATE, UP, Kind, Role

Config = Mapping[str, Any]

RESTORE = "Restore the model's own config."
# Each field that m3q reads, and its key in most configs. A field with no key here is one that most families lack.
_USUAL_KEYS = {
    "hidden_size": "hidden_size",
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_width": "intermediate_size",
    "longest_context": "max_position_embeddings",
    "tied_head": "tie_word_embeddings",
}
# Well above any published model. They keep a damaged config from exhausting memory.
LIMITS = {
    "layers": 512,
    "draft_layers": 512,
    "experts": 1024,
    "shared_experts": 1024,
    "heads": 1024,
    "head_size": 4096,
    "vocab_size": 2**22,
    "longest_context": 2**30,
}
_MAX_WIDTH = 2**18  # for every other size
_MAX_EXPERTS = 2**16  # in all layers together
# A size, and another that it cannot exceed.
_PART_OF = {
    "experts_per_token": "experts",
    "kv_heads": "heads",
    "rotary_size": "head_size",
    "expert_groups": "experts",
    "kept_groups": "expert_groups",
}


@dataclass(frozen=True)
class ConfigSchema:
    """How a family's config describes its text model."""

    # A field's keys where they are not the usual one: the official key, then any that transformers also reads.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    defaults: Config = field(default_factory=dict)  # by official key: what transformers takes for one that is absent
    required: Config = field(default_factory=dict)  # with another value, m3q or vLLM would run another model
    # What the norms of queries and keys span. A family with a `qk_norm` field has them only where that is true.
    qk_norm: Literal["head", "projection"] | None = None
    has_router_bias: bool = False
    moe_layers: Callable[[Config, int], Iterable[int]] = lambda text, layers: range(layers)
    activation: Callable[[Config], Activation] = lambda text: Activation()
    indexer: Callable[[Config], Indexer | None] = lambda text: None

    def key(self, name: str) -> str:
        """The official key of a field, or "" if the family lacks it."""
        return self.aliases.get(name, (_USUAL_KEYS.get(name, ""),))[0]

    def complete(self, config: Config) -> dict[str, Any]:
        """The text model's part of a config, under the official keys and with defaults for those that it lacks."""
        text = {key: value for key, value in section(config, "text_config", config).items() if value is not None}
        for official, *others in self.aliases.values():
            for other in (other for other in others if other in text):
                if text.setdefault(official, value := text.pop(other)) != value:
                    raise InputError(
                        f"config.json has {official} {text[official]!r:.40}, but {other} {value!r:.40}. {RESTORE}"
                    )
        text = {**self.required, **self.defaults, **text}
        if text.get("hidden_act") == "swish":
            text["hidden_act"] = "silu"
        heads = self.size(text, "heads")
        text.setdefault(self.key("kv_heads"), heads)
        text.setdefault(self.key("head_size"), self.size(text, "hidden_size") // heads)
        return text

    def size(self, text: Config, name: str, default: int | None = None, least: int = 1) -> int:
        """Read a field of a completed config, and hold it to its limits."""
        value = size_field(text, self.key(name), default, least=least, limit=LIMITS.get(name, _MAX_WIDTH))
        if (whole := _PART_OF.get(name)) and value > self.size(text, whole, value):
            raise InputError(
                f"config.json has {self.key(name)} {value}, but {self.key(whole)} {text[self.key(whole)]}. {RESTORE}"
            )
        return value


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
        """The shape of every weight that the text model needs, routed experts apart."""
        table = (self.vocab_size, self.hidden_size)
        shapes: dict[Role, Shape] = {Role(Kind.EMBEDDING): table, Role(Kind.NORM, "final"): table[1:]}
        return shapes | ({} if self.tied_head else {Role(Kind.HEAD): table}) | dict(self.layer_shapes)

    def shapes(self) -> dict[Role, Shape]:
        """The shape of every weight that the text model needs, with gate, up and each expert on their own."""
        shapes = dict(self.other_shapes)
        for layer in self.moe_layers:
            for expert in range(self.experts):
                shapes |= mlp_shapes(Kind.EXPERT, layer, self.hidden_size, self.expert_width, expert)
        return shapes


def build_architecture(schema: ConfigSchema, config: Config) -> Architecture:
    text = schema.complete(config)
    for key, value in schema.required.items():
        if text[key] != value:
            raise InputError(f"config.json has {key} {text[key]!r:.40}, and m3q runs this family with {value!r} only.")
    for name in _PART_OF:
        schema.size(text, name, default=1)
    layers, experts = schema.size(text, "layers"), schema.size(text, "experts")
    moe_layers, indexer = tuple(schema.moe_layers(text, layers)), schema.indexer(text)
    if len(moe_layers) * experts > _MAX_EXPERTS:
        raise InputError(
            f"config.json has {len(moe_layers)} layers of {experts} experts ({schema.key('experts')}), "
            f"more than the limit of {_MAX_EXPERTS:,} in all. {RESTORE}"
        )
    if not moe_layers:
        raise InputError(f"config.json gives no layer any experts, and those are what m3q quantizes. {RESTORE}")
    if (groups := schema.size(text, "expert_groups", default=1)) > 1 and (experts % groups or experts == groups):
        raise InputError(
            f"config.json has {schema.key('expert_groups')} {groups}, and {experts} experts make no such number of "
            f"equal groups of two or more. {RESTORE}"
        )

    hidden = schema.size(text, "hidden_size")
    shapes = indexer.shapes(hidden) if indexer else {}
    for layer in range(layers):
        shapes |= _attention_shapes(schema, text, layer)
        if layer in moe_layers:
            shapes |= _moe_shapes(schema, text, layer)
        else:
            shapes |= mlp_shapes(Kind.DENSE_MLP, layer, hidden, schema.size(text, "dense_width"))
    return Architecture(
        hidden_size=hidden,
        vocab_size=schema.size(text, "vocab_size"),
        layers=layers,
        moe_layers=moe_layers,
        heads=schema.size(text, "heads"),
        kv_heads=schema.size(text, "kv_heads"),
        experts=experts,
        expert_width=schema.size(text, "expert_width"),
        activation=schema.activation(text),
        layer_shapes=shapes,
        tied_head=bool(text.get(schema.key("tied_head"))),
        longest_context=schema.size(text, "longest_context"),
        indexer=indexer,
        routed_gain=number_field(text, schema.key("routed_gain"), 1.0),
        logit_divisor=number_field(text, schema.key("logit_divisor"), 1.0),
    )


def mlp_shapes(kind: Kind, layer: int, hidden: int, width: int, expert: int | None = None) -> dict[Role, Shape]:
    shapes = {GATE: (width, hidden), UP: (width, hidden), DOWN: (hidden, width)}
    return {Role(kind, part, layer, expert): shape for part, shape in shapes.items()}


def _attention_shapes(schema: ConfigSchema, text: Config, layer: int) -> dict[Role, Shape]:
    """The four projections with their biases and norms, and the two norms that every layer has."""
    hidden, head = schema.size(text, "hidden_size"), schema.size(text, "head_size")
    queries, keys = schema.size(text, "heads") * head, schema.size(text, "kv_heads") * head
    rows = {"q": queries, "k": keys, "v": keys}
    shapes: dict[Role, Shape] = {
        Role(Kind.NORM, "input", layer): (hidden,),
        **{Role(Kind.ATTENTION, part, layer): (count, hidden) for part, count in rows.items()},
        Role(Kind.ATTENTION, "o", layer): (hidden, queries),
        Role(Kind.NORM, "post_attention", layer): (hidden,),
    }
    if schema.key("qkv_bias") and text[schema.key("qkv_bias")]:
        shapes |= {Role(Kind.BIAS, part, layer): (count,) for part, count in rows.items()}
    if schema.qk_norm and (not schema.key("qk_norm") or text[schema.key("qk_norm")]):
        shapes |= {Role(Kind.NORM, part, layer): (head if schema.qk_norm == "head" else rows[part],) for part in "qk"}
    return shapes


def _moe_shapes(schema: ConfigSchema, text: Config, layer: int) -> dict[Role, Shape]:
    """The router and any shared expert, whose width is given outright or as a number of routed experts'."""
    hidden, experts = schema.size(text, "hidden_size"), schema.size(text, "experts")
    shapes: dict[Role, Shape] = {Role(Kind.ROUTER, "weight", layer): (experts, hidden)}
    if schema.has_router_bias:
        shapes[Role(Kind.ROUTER, "bias", layer)] = (experts,)
    if schema.key("shared_width"):
        shapes |= mlp_shapes(Kind.SHARED_EXPERT, layer, hidden, schema.size(text, "shared_width"))
    elif schema.key("shared_experts"):
        width = schema.size(text, "shared_experts") * schema.size(text, "expert_width")
        shapes |= mlp_shapes(Kind.SHARED_EXPERT, layer, hidden, width)
    return shapes


def section(config: Config, key: str, default: Config) -> Config:
    found = config.get(key) or default
    if not isinstance(found, Mapping):
        raise InputError(f"config.json needs an object for {key}. {RESTORE}")
    return found


def size_field(config: Config, key: str, default: int | None = None, *, least: int = 1, limit: int = _MAX_WIDTH) -> int:
    value = default if not key or config.get(key) is None else config[key]
    if type(value) is not int or not least <= value <= limit:
        kind = "positive whole number" if least else "whole number"
        raise InputError(f"config.json needs a {kind} up to {limit} for {key}, and has {value!r:.40}. {RESTORE}")
    return value


def number_field(config: Config, key: str, default: float) -> float:
    value = config.get(key, default) if key else default
    if not isinstance(value, int | float) or not 0 < value < 1e30:
        raise InputError(f"config.json needs a positive number for {key}, and has {value!r:.40}. {RESTORE}")
    return float(value)
