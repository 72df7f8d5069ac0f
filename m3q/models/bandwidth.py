"""The weight bytes that decoding one token reads, and the limit on speed that they set."""

from m3q.configs.gpus import Gpus
from m3q.models.memory import Layout
from m3q.models.roles import Kind, Role
from m3q.models.sizes import Build

_ONE_GPU = Layout(1, 1, keeps_experts_whole=False)


def bytes_per_token(build: Build, layout: Layout = _ONE_GPU) -> int:
    """Count the bytes that are read one after another: by the busiest rank of each stage, summed over the stages.

    On one GPU, that is each active weight once. Routed experts count at their layer's mean bit width.
    """
    architecture, experts_per_token = build.model.architecture, build.model.experts_per_token
    # Whole experts cannot be shared out evenly: some rank has at least this many of a token's.
    active = -(-experts_per_token // layout.tensor) if layout.keeps_experts_whole else experts_per_token / layout.tensor
    total = sum(build.expert_bytes(layer, in_file=False) for layer in build.layer_bits) * active / architecture.experts
    for role in architecture.other_shapes:
        if role.kind is not Kind.EMBEDDING or architecture.tied_head:
            total += build.weight_bytes(role, in_file=False) / layout.parts(role, architecture.kv_heads)
    return round(total + build.weight_bytes(Role(Kind.EMBEDDING), in_file=False) / architecture.vocab_size)


def tokens_per_second_ceiling(build: Build, layout: Layout, gpus: Gpus) -> float | None:
    """One request's speed, if reading the weights were all its work. None if the cards' bandwidth is not known."""
    return gpus.bandwidth / bytes_per_token(build, layout) if gpus.bandwidth else None
