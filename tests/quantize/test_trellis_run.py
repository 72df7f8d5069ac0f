"""`--format trellis` through every command, with its weights read by the decoder that knows only the specification."""

import json
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import runs, tiny
from tests.hub import REPO
from tests.vllm.decoded import decoded_twin

BUDGET = "--bits", 2.75, "--dense-bits", 16
TRELLIS = "--format", "trellis", *BUDGET
UP = "model.layers.1.block_sparse_moe.experts.3.w3"


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    """The run, and its source with the decoded weights."""
    run = runs.quantize(trained("m2"), tmp_path_factory.mktemp("trellis") / "out", *TRELLIS, "--effort", "fast")
    return run, decoded_twin(trained("m2"), run.folder)


def kl(source, twin):
    """Without the worst 1% of tokens, as `runs.kl_from_source`."""
    expected, found = (runs.logits(folder).log_softmax(-1) for folder in (source, twin))
    by_token = (expected.exp() * (expected - found)).sum(-1).flatten().sort().values
    return by_token[: len(by_token) * 99 // 100].mean().item()


def test_loses_less_than_integers_in_no_more_bytes_and_less_when_tuned(tmp_path):
    """On random weights. A trained tiny model uses so few directions that tuning takes any format's KL to 1e-7."""
    source, losses, sizes = tiny.build(tmp_path / "source", tiny.m2_config(layers=1), steps=0), {}, {}
    for case in product(("trellis", "int"), ("rtn", "fast")):
        flags = *BUDGET, "--format", case[0], "--effort", case[1], *["--bits", 2.8] * ("int" in case)
        run = runs.quantize(source, tmp_path / "-".join(case), *flags, calibrated="fast" in case)
        losses[case], sizes[case] = kl(source, decoded_twin(source, run.folder)), run.manifest["total_bytes"]
    for effort in ("rtn", "fast"):
        assert sizes["trellis", effort] <= sizes["int", effort]
        assert losses["trellis", effort] < 0.75 * losses["int", effort], losses
    assert losses["trellis", "fast"] < losses["trellis", "rtn"] / 2, losses


def test_is_as_planned_and_inspected_and_verifies_against_its_source(trained, tuned):
    run, _ = tuned
    planned = json.loads(runs.command("plan", trained("m2"), *TRELLIS, "--json").stdout)
    assert planned["total_bytes"] == pytest.approx(run.manifest["total_bytes"], rel=0.005)
    assert "--format trellis" in planned["commands"]["quantize"]
    assert "trellis" in runs.command("inspect", run.folder).stdout
    assert any(bits % 1 for layer in run.json("m3q-plan.json")["layers"].values() for bits in layer["down"])
    assert all(0 < error < 0.2 for error in run.manifest["layers"]["1"]["output_error"])
    runs.verify(run.folder, "--source", trained("m2"))


def test_stopped_run_goes_on_to_the_same_weights(trained, tuned, tmp_path, monkeypatch):
    arguments = trained("m2"), tmp_path / "out", *TRELLIS, "--effort", "fast"
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, at="report-1.json")
        runs.quantize(*arguments, status=1)
    assert "Going on after layer 0" in (run := runs.quantize(*arguments)).stderr
    for shard in tuned[0].folder.glob("*.safetensors"):
        assert (run.folder / shard.name).read_bytes() == shard.read_bytes()


def test_hub_source_within_max_disk_gives_the_same_weights(hub, trained, tuned, tmp_path):
    hub.publish(trained("m2"))
    run = runs.quantize(REPO, tmp_path / "out", *TRELLIS, "--effort", "fast", "--max-disk", "1MB")
    for shard in tuned[0].folder.glob("*.safetensors"):
        assert (run.folder / shard.name).read_bytes() == shard.read_bytes()


def test_converts_without_loss_and_stock_loaders_refuse_it(trained, tuned, tmp_path):
    (run, twin), source = tuned, trained("m2")
    native = runs.convert(run.folder, tmp_path / "native")
    for each in (run, native):
        section = each.json("config.json")["quantization_config"]
        assert (section["quant_method"], section["trellis_codebook"]) == ("autoround_mixed", "octagon12")
        with pytest.raises(ValueError, match="m3q convert --target bf16"):
            AutoModelForCausalLM.from_pretrained(each.folder)
    runs.verify(native.folder, "--source", run.folder)

    plain, expected = runs.convert(native.folder, tmp_path / "bf16", "bf16").folder, tiny.read(twin)
    for name, found in tiny.read(plain).items():
        torch.testing.assert_close(found.float(), expected[name].float(), rtol=2**-7, atol=1e-8)
    runs.verify(plain, "--source", source)


def test_eval_scores_the_decoded_weights(trained, tuned, tmp_path):
    flags = "--reference", trained("m2"), "--limit", 4, "--seq-len", 48
    found, expected = (
        runs.evaluate(folder, tmp_path / name, "kl", *flags)["results"]["kl"]["candidate"]
        for name, folder in (("packed", tuned[0].folder), ("decoded", tuned[1]))
    )
    assert found > 0 and found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"tensors": lambda t: t[f"{UP}.column_scales"].view(torch.uint8)[5].add_(128)}, "differ, but"),
        ({"tensors": lambda t: t[f"{UP}.row_scales"].fill_(torch.nan)}, "row_scales holds NaN"),
        ({"tensors": lambda t: t[f"{UP}.row_scales"].mul_(1e3)}, "absurd size"),
        ({"tensors": lambda t: t.pop(f"{UP}.rings")}, "rings is missing"),
        ({"config": lambda c: c["quantization_config"].pop("trellis_codebook")}, "has no trellis_codebook"),
        ({"config": lambda c: c["quantization_config"].update(trellis_codebook="later")}, "upgrade m3q"),
    ],
    ids=["unshared", "nan", "huge", "missing", "no codebook", "newer codebook"],
)
def test_verify_names_damage(tuned, tmp_path, damage, words):
    problems = runs.verify(runs.edited(tuned[0].folder, tmp_path / "damaged", **damage), status=1)["problems"]
    assert any(words in problem for problem in problems), problems


def test_what_cannot_be_a_trellis_is_refused_before_any_work(trained, editable, tuned, tmp_path):
    narrow = runs.quantize(editable("m2", intermediate_size=192), tmp_path / "out", *TRELLIS, status=2)
    assert "4 × 128" in narrow.stderr and "--format int" in narrow.stderr
    assert "already packed" in runs.quantize(tuned[0].folder, tmp_path / "out", status=2).stderr
    plan = tuned[0].folder / "m3q-plan.json"
    assert "--effort rtn" in runs.command("serve", trained("m2"), "--plan", plan, "--print", status=2).stderr
