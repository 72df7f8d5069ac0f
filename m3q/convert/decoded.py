"""`--target bf16`: decoded weights under the official names, which plain transformers loads."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from m3q.checkpoint.shards import Entry, Shard, shards_by_layer
from m3q.convert.draft import Draft, Naming
from m3q.models.roles import DOWN, GATE_UP, Kind, Role


def draft_decoded(naming: Naming) -> Draft:
    model, roles = naming.model, naming.roles
    if model.family.stacks_experts:
        roles = [role for role in roles if role.kind is not Kind.EXPERT]
        roles += [Role(Kind.EXPERT, part, layer) for layer in model.architecture.moe_layers for part in (GATE_UP, DOWN)]
    shards = layer_shards(naming, roles, lambda role: {"weight": model.unquantized(role)})
    why = "unquantized, which transformers and vLLM load with no plugin"
    return Draft(list(shards.values()), naming.config(), naming.left_out(model.inventory.activation_scales), why)


def layer_shards(
    naming: Naming, roles: Iterable[Role], parts_of: Callable[[Role], dict[str, Entry]]
) -> dict[int | None, Shard]:
    entries: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    entries[None] = {official: naming.model.passenger_entry(name) for official, name in naming.passengers.items()}
    for role in roles:
        entries[role.layer] |= {
            naming.family.tensor_name(role, suffix): part for suffix, part in parts_of(role).items()
        }
    return shards_by_layer(entries, naming.model.architecture.layers)
