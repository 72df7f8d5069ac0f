"""`verify --source` passes a copy that computes what its source does, or a part of it, and names what does not."""

import json
import re

import pytest
import torch

from tests import runs, tiny
from tests.convert.exports import AWQ, by_auto_round
from tests.convert.test_values import as_block_fp8
from tests.runs import verify

FED = {
    "input_layernorm": r"self_attn\.(index_)?[qkv]_proj\.weight",
    "post_attention_layernorm": r".*\.(gate|w1|w3|gate_proj|up_proj)\.weight",
}
ROUTER = r".*\.gate\.weight"


def moved(forgotten="$^", *, through_up=True, spread=0.5):
    """AWQ's moves, in every layer: from both norms, from v to o, and from up to down."""

    def change(tensors):
        generator = torch.Generator().manual_seed(0)
        offset = int(any("vision" in name for name in tensors))  # M3's gains are one more than its weights

        def draw(count):
            return torch.randn(count, generator=generator).mul(spread).exp()

        def scale(name, by):
            if name in tensors and not re.fullmatch(forgotten, name):
                tensors[name] = (tensors[name].float() * by).to(tensors[name].dtype)

        for name in sorted(tensors):
            layer, _, norm = name.removesuffix(".weight").rpartition(".")
            if norm in FED and "vision" not in name:
                scales = draw(128)
                tensors[name] = ((tensors[name].float() + offset) / scales - offset).bfloat16()
                for fed in [fed for fed in tensors if re.fullmatch(rf"{layer}\.{FED[norm]}", fed)]:
                    scale(fed, scales)
            elif norm == "v_proj" and "vision" not in name:
                scales = draw(len(tensors[name]))
                scale(name, 1 / scales[:, None])
                scale(f"{layer}.v_proj.bias", 1 / scales)
                scale(f"{layer}.o_proj.weight", scales.view(2, -1).repeat_interleave(2, 0).flatten())
            elif norm in ("w3", "up_proj") and through_up:
                scale(name, 1 / (scales := draw(len(tensors[name])))[:, None])
                scale(f"{layer}.{'w2' if norm == 'w3' else 'down_proj'}.weight", scales)
        if any("layers.3." in name for name in tensors):  # GLM's draft layer is left as it was
            tensors |= {name: tensor for name, tensor in before.items() if "layers.3." in name}

    def remembering(tensors):
        before.update(tensors)
        change(tensors)

    before = {}
    return remembering


def pruned(kept, count_key="num_local_experts"):
    def change(tensors):
        old = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
        for number, origin in enumerate(kept):
            own = (name for name in old if f".experts.{origin}." in name)
            tensors |= {name.replace(f".experts.{origin}.", f".experts.{number}."): old[name] for name in own}
        tensors |= {
            name: tensor[kept] for name, tensor in tensors.items() if re.fullmatch(f"{ROUTER}|.*e_score.*", name)
        }

    return change, lambda config: config.update({count_key: len(kept)})


def problems(folder, source):
    return verify(folder, "--source", source, status=1)["problems"]


@pytest.mark.parametrize("family", ["m2", "m3", "glm4"])
def test_moved_scales_pass_where_the_model_computes_the_same(trained, tmp_path, family):
    copy = runs.edited(trained(family), tmp_path / "copy", moved(through_up=family != "m3"))
    assert not verify(copy, "--source", trained(family))["warnings"]
    assert (runs.logits(copy, 2) - runs.logits(trained(family), 2)).abs().median() < 0.01


@pytest.mark.parametrize(
    ("family", "forgotten", "named"),
    [
        ("m2", r"model\.layers\.1" + ROUTER, "layers.1.block_sparse_moe.gate (the router) was not rescaled"),
        ("m2", r".*layers\.0.*\.5\.w2\.weight", "layers.0.block_sparse_moe.experts.5.w3 differs"),
        ("m3", r".*layers\.1.*index_k_proj\.weight", "layers.1.self_attn.index_k_proj was not rescaled"),
        ("glm4", r".*layers\.1.*v_proj\.bias", "layers.1.self_attn.v_proj differs"),
    ],
)
def test_weight_that_missed_the_scales_is_named(trained, tmp_path, family, forgotten, named):
    copy = runs.edited(trained(family), tmp_path / "copy", moved(forgotten, through_up=family != "m3"))
    found = problems(copy, trained(family))
    assert named in found[0] and all(named.split(".")[1] == re.search(r"\d", text)[0] for text in found)


def test_scales_cannot_pass_through_m3s_clamped_activation(trained, tmp_path):
    assert "w3 differs" in "".join(problems(runs.edited(trained("m3"), tmp_path / "copy", moved()), trained("m3")))


@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_moved_scales_pass_once_quantized_and_a_forgotten_router_does_not(trained, tmp_path, spread):
    source = trained("m2")
    copy = by_auto_round(runs.edited(source, tmp_path / "moved", moved(spread=spread)), tmp_path / "awq", "awq", **AWQ)
    verify(copy.folder, "--source", source)
    routers = {name: tensor for name, tensor in tiny.read(source).items() if re.fullmatch(ROUTER, name)}
    found = problems(runs.edited(copy.folder, tmp_path / "forgot", lambda tensors: tensors.update(routers)), source)
    assert len(found) == 2 and all("gate (the router) was not rescaled" in problem for problem in found)


@pytest.mark.parametrize("gains", [torch.tensor(1.1), 1 + 0.05 * torch.arange(128).cos()], ids=["even", "uneven"])
def test_changed_norm_does_not_hide_in_the_error_of_quantized_matrices(made, tmp_path, gains):
    norm = "model.layers.1.input_layernorm"
    copy = runs.edited(made("m2", "by layer, dense 8"), tmp_path / "copy", lambda t: t[f"{norm}.weight"].mul_(gains))
    (problem,) = problems(copy, made("m2", None))
    assert problem.startswith(f"{norm} differs")


def test_block_fp8_that_another_tool_decoded_to_f16_passes(trained, tmp_path):
    def decode(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            weight = name.removesuffix("_scale_inv")
            tensors[weight] = (tensors[weight].float() * tensors.pop(name)).half()

    source = as_block_fp8(trained("m2"), tmp_path / "fp8")
    verify(runs.edited(source, tmp_path / "copy", decode, lambda c: c.pop("quantization_config")), "--source", source)


def test_pruned_experts_are_traced_to_the_sources(trained, tmp_path):
    source = trained("m2")
    copy = runs.edited(runs.edited(source, tmp_path / "moved", moved()), tmp_path / "copy", *pruned([6, 1, 2, 7, 4]))
    assert "keeps 5 of the source's 8" in verify(copy, "--source", source)["warnings"][0]
    assert "other dimensions" in problems(source, copy)[0]

    def misalign(tensors):
        tensors[name] = tensors[name := "model.layers.1.block_sparse_moe.gate.weight"][[1, 0, 2, 3, 4]]

    found = problems(runs.edited(copy, tmp_path / "misaligned", misalign), source)
    assert {re.search(r"e_score|experts\.\d", text)[0] for text in found} == {"e_score", "experts.0", "experts.1"}


def test_pruning_must_keep_experts_in_their_routers_groups(editable, tmp_path):
    source = editable("glm4", n_group=2, topk_group=1)
    verify(runs.edited(source, tmp_path / "even", *pruned([0, 3, 5, 6], "n_routed_experts")), "--source", source)
    uneven = runs.edited(source, tmp_path / "uneven", *pruned([0, 1, 3, 6], "n_routed_experts"))
    assert "moved experts between them" in problems(uneven, source)[0]


def test_tokenizer_that_another_tool_saved_again_is_compared_by_what_it_does(trained, tmp_path):
    copy = runs.edited(trained("m2"), tmp_path / "copy")
    settings = json.loads((copy / "tokenizer_config.json").read_text()) | {"chat_template": tiny.CHAT_TEMPLATE}
    (copy / "chat_template.jinja").unlink()
    (copy / "tokenizer_config.json").write_text(json.dumps(settings))
    verify(copy, "--source", trained("m2"))
    (copy / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<s>"}))
    assert "tokenizer_config.json differs" in "".join(problems(copy, trained("m2")))
