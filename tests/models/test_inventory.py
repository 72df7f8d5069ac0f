from collections import Counter

import pytest
import torch

from m3q.errors import InputError
from m3q.models.families import table
from m3q.models.families.table import family_of
from m3q.models.index import take_inventory
from m3q.models.model import Model
from m3q.models.roles import Kind, Role
from tests import real, tiny
from tests.families import FAMILIES

EXPERT = "model.layers.1.block_sparse_moe.experts.3.w2"


@pytest.mark.parametrize(
    ("name", "expert_matrices", "expert_format", "vision"),
    [
        ("MiniMax-M2.7", 62 * 256 * 3, "block FP8", 0),
        ("MiniMax-M3", 57 * 128 * 3, "unquantized", 523),
        ("MiniMax-M3-MXFP8", 57 * 128 * 3, "MXFP8", 523),
        ("MiniMax-M3.1-Flash", 57 * 128 * 3, "NVFP4", 523),
    ],
)
def test_real_checkpoints_are_accounted_for_with_nothing_left(name, expert_matrices, expert_format, vision):
    config = real.config(name)
    family = family_of(config)
    specs = real.specs(name)
    inventory = take_inventory(family, config, specs).require_sound()

    in_weights = [name for weight in inventory.weights.values() for name in weight.tensors.values()]
    assert sorted([*in_weights, *inventory.passthrough, *inventory.activation_scales]) == sorted(specs)
    formats = Counter(w.format.name for role, w in inventory.weights.items() if role.kind is Kind.EXPERT)
    assert formats == {expert_format: expert_matrices}
    assert len(inventory.passthrough) == vision
    assert all(family.name_of(role) == weight.module for role, weight in inventory.weights.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints_are_accounted_for_with_nothing_left(trained, family):
    inventory = Model.open(trained(family)).inventory
    in_weights = {name for weight in inventory.weights.values() for name in weight.tensors.values()}
    assert sorted([*in_weights, *inventory.passthrough]) == sorted(tiny.read(trained(family)))


def test_gate_names_both_the_router_and_a_projection():
    role_of = family_of({"model_type": "minimax_m3_vl"}).role_of
    layer = "model.language_model.layers.30.mlp"
    assert role_of(f"{layer}.gate") == Role(Kind.ROUTER, "weight", 30)
    assert role_of(f"{layer}.gate_proj") == Role(Kind.DENSE_MLP, "gate", 30)
    assert role_of(f"{layer}.experts.7.gate_proj") == Role(Kind.EXPERT, "gate", 30, 7)


def test_another_family_is_refused_with_those_that_work(editable):
    with pytest.raises(InputError, match="'unheard_of'") as refusal:
        Model.open(editable("m2", model_type="unheard_of"))
    assert all(family.title in str(refusal.value) for family in table.FAMILIES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}.weight"), f"lacks {EXPERT}"),
        (lambda t: t.update({f"{EXPERT}.bias": torch.ones(128)}), f"{EXPERT}.bias has no place"),
        (lambda t: t.update({f"{EXPERT}.weight": torch.ones(128, 64)}), r"is F32 \[128, 64\], but config"),
        (
            lambda t: t.update({f"{EXPERT}.weight": torch.ones(128, 128, dtype=torch.int8)}),
            "in a format that m3q does not read",
        ),
        (lambda t: t.update({f"{EXPERT}.weight_scale_inv": torch.ones(1, 1)}), "does not belong"),
        (
            lambda t: t.update({f"{EXPERT}.weight": torch.ones(128, 128).to(torch.float8_e4m3fn)}),
            f"{EXPERT}.weight_scale_inv is missing",
        ),
        (
            lambda t: t.update({"model.layers.1.mlp.experts.3.down_proj.weight": torch.ones(128, 128)}),
            "are the same weight",
        ),
    ],
)
def test_damaged_inventory_is_refused_by_name(editable, change, message):
    with pytest.raises(InputError, match=message):
        Model.open(editable("m2", change))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"layers\.1\..* has no place"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ({"num_local_experts": 10**9}, "up to 1024 for num_local_experts"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_config_that_disagrees_with_its_tensors_is_refused(editable, changes, message):
    with pytest.raises(InputError, match=message):
        Model.open(editable("m2", **changes))
