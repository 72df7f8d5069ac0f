"""Dense matrices at 5 and 6 bits, a quantized head and embedding, and `--dense-bits auto`."""

import json
import shlex
import zipfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from m3q import api
from m3q.checkpoint.source import Source
from m3q.configs.budget import Budget
from m3q.configs.measurement import DenseCosts, Measurement
from m3q.configs.plan import INTEGER_BIT_WIDTHS
from m3q.formats.table import INT
from m3q.models.index import ModelIndex
from m3q.models.model import Model
from m3q.models.roles import Kind, Role
from m3q.models.sizes import Blueprint, Build, dense_key
from m3q.quantize.budget import Problem
from tests import real, runs, tiny
from tests.quantize.test_solve import layer_costs, random_costs
from tests.stored.make import QUANTIZE

HEAD, EMBEDDING = "language_model.lm_head", "language_model.model.embed_tokens"


def pinned(source, output, pins, *flags, status=0):
    (file := output.with_suffix(".json")).write_text(json.dumps({"pins": pins}))
    return runs.quantize(source, output, "--plan", file, "--effort", "rtn", *flags, calibrated=False, status=status)


def tensor_bytes(folder):
    return sum(tensor.nbytes for tensor in tiny.read(folder).values())


def test_pinned_tables_and_fused_groups_go_through_every_command(trained, tmp_path, monkeypatch):
    for module in ("m3q.models.model", "m3q.quantize.tables"):
        monkeypatch.setattr(f"{module}.TABLE_ROWS", 128)
    pins = [{"role": "head", "bits": 6}, {"role": "embedding", "bits": 8}, {"role": "attention_o", "bits": 6}]
    source, output = trained("m3"), tmp_path / "out"
    pinned(source, output, pins, "--dense-bits", 5)
    tensors, attention = tiny.read(output), "language_model.model.layers.1.self_attn"
    widths = {HEAD: 6, EMBEDDING: 8, f"{attention}.k_proj": 5, f"{attention}.o_proj": 6}
    assert {module: runs.bits_of(tensors, module) for module in widths} == widths
    theirs, model = runs.decoded_by_auto_round(output), Model.open(output)
    for kind, module in ((Kind.HEAD, HEAD), (Kind.EMBEDDING, EMBEDDING)):
        torch.testing.assert_close(model.weight(Role(kind)), theirs[f"{module}.weight"])
    planned = api.plan(source, plan=output / "m3q-plan.json")["total_bytes"]
    assert planned == pytest.approx(tensor_bytes(output), rel=0.005)
    assert api.inspect(output)["formats_by_role"]["head"] == [INT.name]

    native = runs.convert(output, tmp_path / "native", "vllm-native", "--text-only").folder
    assert torch.equal(tiny.read(native)["lm_head.qweight"], tensors[f"{HEAD}.qweight"])
    assert runs.verify(native, "--source", source)["needs_plugin"]
    runs.verify(runs.convert(output, tmp_path / "bf16", "bf16").folder, "--source", source)
    orphan = runs.edited(output, tmp_path / "orphan")
    fp4 = runs.convert(orphan, tmp_path / "fp4", "mxfp4", "--effort", "rtn").folder
    assert torch.equal(tiny.read(fp4)[f"{HEAD}.weight"], model.weight(Role(Kind.HEAD)).bfloat16())

    def undeclare(config):
        del config["quantization_config"]["extra_config"]["model.embed_tokens"]

    assert (
        "embed_tokens" in runs.verify(runs.edited(native, tmp_path / "bad", config=undeclare), status=1)["problems"][0]
    )


def test_tied_table_of_any_vocabulary_is_one_matrix(editable, tmp_path):
    def lengthen_and_copy(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["model.embed_tokens.weight"] = torch.cat([table, table[:3]])
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    source = editable("granite", lengthen_and_copy, vocab_size=tiny.VOCABULARY + 3)
    assert "8 or 16" in pinned(source, tmp_path / "no", [{"role": "head", "bits": 6}], status=2).stderr
    run = pinned(source, tmp_path / "out", [{"role": "head", "bits": 8}], "--mix", "layer")
    assert not any(name.startswith("lm_head") for name in tiny.read(run.folder))
    assert "lm_head.weight" in run.manifest["left_out"] and "transformers_weights" in run.json("config.json")
    found, wanted = Model.open(run.folder).table(Role(Kind.HEAD)), tiny.read(source)["lm_head.weight"].float()
    assert 0 < (found - wanted).norm() < 0.01 * wanted.norm()
    native = runs.convert(run.folder, tmp_path / "native").folder
    assert "embedding" in runs.verify(native, "--source", source)["plugin_reason"]


def measured(problem, experts, cost_of):
    """`cost_of(key)` is the cost of a weight, which each bit quarters."""
    totals = {}
    for role, shape in problem.model.architecture.other_shapes.items():
        if key := dense_key(role):
            totals[key] = totals.get(key, 0) + cost_of(key) * shape[0] * shape[1]
    curve = 4.0 ** -np.array(INTEGER_BIT_WIDTHS)
    dense = tuple(DenseCosts(*key, (total * curve).tolist()) for key, total in totals.items())
    return replace(problem, measurement=Measurement({}, experts, dense=dense))


@pytest.mark.parametrize(
    ("budget", "is_auto"),
    [
        ({"size": "170GB"}, True),
        ({"gpus": "2x96GB"}, True),
        ({"gpus": "2x96GB", "mix": "layer", "format": "trellis"}, True),
        ({"gpus": "2x96GB", "mix": "layer"}, False),
        ({"gpus": "2x96GB", "bits": 3.0}, False),
        ({"bits": 3.2}, False),
        ({"bits": 3.2, "dense_bits": " Auto"}, True),
    ],
)
def test_auto_is_the_default_for_a_size_or_gpus_and_assumes_typical_widths(budget, is_auto):
    problem = Problem.of(real.config("MiniMax-M3"), Budget(**budget))
    widths = problem.at(problem.bits).dense_widths
    assert any("assumes typical widths" in note for note in problem.notes) == is_auto
    assert (widths["shared_expert"], widths["head"], widths["embedding"]) == ((6, 8, 8) if is_auto else (8, 16, 16))


def test_widths_rise_with_the_budget_and_leave_the_floor_only_to_fit():
    def problem_at(gigabytes, dense_bits="auto"):
        return Problem.of(real.config("MiniMax-M3"), Budget(size=f"{gigabytes}GB", dense_bits=dense_bits))

    smallest = problem_at(1).at(2).total_bytes / 1e9  # with nothing fitting, it reports the floors
    tight, floor, roomy = problem_at(smallest - 0.5), problem_at(smallest + 0.1), problem_at(400)
    assert tight.fits(tight.at(tight.bits)) and tight.at(2).dense_widths["attention"] < 4
    assert not (default := problem_at(smallest - 0.5, None)).fits(default.at(2))
    assert "warning" in tight.notes[0] and len(floor.notes) == 1 and floor.at(2).dense_widths["attention"] == 4
    assert {roomy.at(8).dense_widths[kind] for kind in ("attention", "head")} == {8, 16}


@pytest.mark.parametrize("limit", [{"size": "180GB"}, {"gpus": "2x96GB"}, {"gpus": "3x80GB"}])
def test_one_budget_goes_where_m3_needs_it_and_is_never_passed(limit, tmp_path):
    (tmp_path / "pins.json").write_text('{pins: [{role: "attention_o", layers: 9, bits: 3}]}')
    problem = Problem.of(real.config("MiniMax-M3"), Budget(**limit, plan=tmp_path / "pins.json"))
    experts = random_costs(0, 57, 128)
    usual = np.median([costs.down for costs in experts.values()], (0, 1))[0] * 16 / (6144 * 3072)
    gains = {("attention_qkv", 5): 1e5, ("attention_qkv", 6): 1e-5, ("head", None): 1e-5}
    problem = measured(problem, experts, lambda key: usual * gains.get(key, 20))
    plan = problem.plan()
    assert [plan.dense_bits_of(key) for key in [*gains, ("attention_o", 9)]] == [8, 4, 6, 3]
    build = Build.planned(problem.model, plan)
    assert problem.fits(build) and not problem.fits(problem.at(build.expert_bits + 0.003))


def test_no_other_dense_widths_predict_much_less_loss_at_the_same_size(monkeypatch, tmp_path):
    monkeypatch.setattr("m3q.quantize.dense_widths._CAUTION", 1)
    config, rng = tiny.m2_config(num_local_experts=64), np.random.default_rng(0)
    experts = {n: layer_costs(*rng.lognormal(0, 1, (2, 64)), [999] * 64) for n in (0, 1)}
    gains = {"attention_qkv": 3e-4, "attention_o": 3e-3, "head": 3e-3, "embedding": 1e-6}

    def loss_of(**budget):
        problem = measured(Problem.of(config, Budget(size="2.9MB", **budget)), experts, lambda key: gains[key[0]])
        return problem.loss(problem.plan())

    def loss_with(widths):
        pins = [{"role": role, "bits": bits} for role, bits in zip(gains, widths, strict=True)]
        (tmp_path / "pins.json").write_text(json.dumps({"pins": pins}))
        return loss_of(plan=tmp_path / "pins.json")

    losses = [loss_with(widths) for widths in product((4, 5, 6), (5, 6, 8), (6, 8), [8])]
    assert loss_of() < 1.002 * min(losses) < 0.99 * max(losses)


@pytest.mark.parametrize(("family", "format"), [("m3", "int"), ("granite", "trellis")])
def test_measured_run_fits_and_plan_finds_its_widths_again(trained, tmp_path, family, format):
    source, output = trained(family), tmp_path / "out"
    size = api.plan(source, bits=2.7)["total_bytes"]
    promised = api.plan(source, size=size, format=format, output=tmp_path / "open.json")
    assert "--bits" not in shlex.split(api.plan(source, size=size)["commands"]["quantize"])
    common = "--device", "cpu", "--calib", runs.windows_file(tmp_path), "--samples", 4
    run = runs.command("quantize", source, "--plan", tmp_path / "open.json", "-o", output, *common, folder=output)
    assert "auto chose" in run.stderr and "typical" not in run.stderr
    assert 0.98 * promised["total_bytes"] < tensor_bytes(output) <= size and run.manifest["expert_bits"] > 2.7
    runs.verify(runs.convert(output, tmp_path / "native").folder, "--source", source)
    api.plan(output, size=size, output=tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["pins"] == run.json("m3q-plan.json")["pins"]


@torch.no_grad()
def test_costs_are_of_the_size_of_the_real_kl_and_a_narrow_head_gains_by_ldlq(editable, tmp_path):
    # With every expert chosen, no choice can flip, which no gradient foresees.
    source, windows = editable("glm4", num_experts_per_tok=8, n_group=1, topk_group=1), tiny.windows(32, 48, 5)
    (tmp_path / "pins.json").write_text('{pins: [{role: "head", bits: 3}]}')
    run = runs.quantize(source, tmp_path / "out", "--plan", tmp_path / "pins.json", "--samples", 32, "--effort", "fast")
    costs = {(it["role"], it["layer"]): it["costs"] for it in run.json("m3q-measurement.json")["dense"]}
    model = tiny.load(source)
    # Some of these KLs are near 1e-8, where F32's log-probabilities are noise.
    text, exact = model.get_decoder(), model(input_ids=windows).logits.double().log_softmax(-1)

    def kl_with(weights, rounded):
        originals = [weight.data for weight in weights]
        for weight in weights:
            weight.data = rounded(weight.data)
        found = model(input_ids=windows).logits.double().log_softmax(-1)
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
        return (exact.exp() * (exact - found)).sum(-1).mean().item()

    def plainly(bits):
        return lambda weight: INT.round_to_nearest(weight, INT.scheme(bits, 128)).decode()

    def with_shuffled_error(weight):
        """A cost is a mean over roundings. One alone can be far off where the inputs have few directions."""
        return weight + (plainly(6)(weight) - weight) * torch.randn(weight.shape, generator=generator).sign()

    generator = torch.Generator().manual_seed(0)
    attention, head = text.layers[2].self_attn, [model.lm_head.weight]
    for key, weights in {
        ("head", None): head,
        ("embedding", None): [text.embed_tokens.weight],
        ("attention_qkv", 2): [getattr(attention, f"{part}_proj").weight for part in "qkv"],
        ("attention_o", 0): [text.layers[0].self_attn.o_proj.weight],
        ("shared_expert_down", 1): [text.layers[1].mlp.shared_experts.down_proj.weight],
        ("dense_mlp_down", 0): [text.layers[0].mlp.down_proj.weight],
    }.items():
        real_kl = np.mean([kl_with(weights, with_shuffled_error) for _ in range(8)])
        assert 1 / 4 < costs[key][INTEGER_BIT_WIDTHS.index(6)] / real_kl < 2, key
    tuned = Model.open(run.folder).weight(Role(Kind.HEAD))
    assert kl_with(head, lambda _: tuned) < 0.7 * kl_with(head, plainly(3))


# 0.1.0 counted on 95% of the last card, where vLLM's margin would now leave nothing.
@pytest.mark.parametrize(("flag", "limit"), [("--size", None), ("--gpus", "1xH100"), ("--gpus", "1x3GiB")])
def test_run_that_0_1_0_began_keeps_its_dense_bits_through_two_restarts(tmp_path, monkeypatch, flag, limit):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/0.1.0.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    if flag == "--size":  # that from which 0.1.0 would have derived this run's 3.2 bits
        problem = Problem.of(json.loads(Path("source/config.json").read_text()), Budget(bits=3.2, group_size=32))
        model = Blueprint.indexed(ModelIndex.open(Source.locate("source")))
        limit = f"{replace(problem, model=model).at(3.2).total_bytes}B"
    words = *QUANTIZE[:2], flag, limit, *QUANTIZE[4:], "-o", "half-tuned"
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, "report-1.json")
        assert "disk is full" in runs.command(*words, status=1).stderr
    run = runs.command(*words, folder=Path("half-tuned"))
    assert "Going on after layer 0" in run.stderr and run.manifest["settings"]["dense_bits"] == 8
