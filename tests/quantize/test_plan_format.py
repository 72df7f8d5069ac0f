"""`--format`, with a format that m3q has never seen: one class, and a row in the table."""

import json
import shlex

import numpy as np
import pytest
import torch

from m3q import api
from m3q.configs.measurement import Measurement
from m3q.formats import table
from m3q.formats.base import Encoded, Format, TensorSpec
from m3q.models import index
from m3q.quantize.allocate import even_costs
from tests import runs, tiny

BIT_WIDTHS = (1.5, 2, 2.5, 3, 4)


class Pairs(Format):
    """Two weights share a number of `2 * bits` bits, so a weight has floor(2^bits) levels."""

    name, key = "pairs", "pairs"
    suffixes = ("pair_codes", "pair_scales")
    bit_widths, group_size, rows = BIT_WIDTHS, 32, 16

    def block(self, scheme):
        return self.rows, 32

    def scheme_of(self, shape, specs):
        size = specs["pair_codes"].shape[1]
        return self.scheme(min(self.bit_widths, key=lambda bits: abs(bits * shape[1] / 8 - size)))

    def layout(self, shape, scheme, found):
        codes = TensorSpec("U8", (shape[0], int(shape[1] * scheme.bits / 8)))
        return {"pair_codes": codes, "pair_scales": TensorSpec("F16", (shape[0], shape[1] // 32))}

    def round_to_nearest(self, weight, scheme, kernels=None):
        levels, groups = int(2**scheme.bits), weight.float().unflatten(1, (-1, 32))
        scales = (2 * groups.abs().amax(-1, keepdim=True) / levels).clamp_min(1e-4)
        codes = (groups / scales + levels / 2).floor().clamp(0, levels - 1).long().view(len(weight), -1, 2)
        stream = (codes[..., :1] * levels + codes[..., 1:]) >> torch.arange(int(2 * scheme.bits)) & 1
        packed = torch.from_numpy(np.packbits(stream.flatten(1).numpy(), axis=1))
        return Encoded({"pair_codes": packed, "pair_scales": scales[..., 0].half()}, tuple(weight.shape), self)

    def decode(self, parts):
        scales = parts["pair_scales"].float()
        stream = torch.from_numpy(np.unpackbits(parts["pair_codes"].numpy(), axis=1)).view(*scales.shape, 16, -1)
        levels, pairs = int(2 ** (stream.shape[-1] / 2)), (stream.long() << torch.arange(stream.shape[-1])).sum(-1)
        codes = torch.stack([pairs // levels, pairs % levels], -1).flatten(2)
        return ((codes - (levels - 1) / 2) * scales[..., None]).flatten(1)


@pytest.fixture(autouse=True)
def pairs(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "FORMATS", (Pairs(), *table.FORMATS))
    monkeypatch.setattr(index, "_SUFFIXES", index._SUFFIXES | set(Pairs.suffixes))  # read from the table on import
    monkeypatch.chdir(tmp_path)


def test_planned_command_makes_the_planned_checkpoint(trained, tmp_path):
    source = trained("m2")
    planned = json.loads(runs.command("plan", source, "--bits", 1.8, "--format", "Pairs", "--json").stdout)
    assert (planned["format"], list(planned["widths"])) == ("pairs", ["1.5", "2"])
    words = shlex.split(planned["commands"]["quantize"])
    made = json.loads(runs.command(*words[1:-2], "--effort", "rtn", "--device", "cpu", "--json").stdout)
    folder = tmp_path / made["output"]
    assert folder.name == words[-1] == f"{source.name}-1.8bit-pairs"
    assert made["widths"] == planned["widths"] and 1.78 < made["expert_bits"] <= 1.8

    tensors = tiny.read(folder)
    assert planned["total_bytes"] == pytest.approx(sum(each.nbytes for each in tensors.values()), rel=0.005)
    plan = json.loads((folder / "m3q-plan.json").read_text())
    assert plan["expert_format"] == "pairs"
    for expert, bits in enumerate(plan["layers"]["1"]["down"]):
        codes, scales = (tensors[f"model.layers.1.block_sparse_moe.experts.{expert}.w2.{s}"] for s in Pairs.suffixes)
        assert str(bits) in ("1.5", "2") and 8 * codes.numel() == bits * 32 * scales.numel()
    assert api.plan(source, plan=folder / "m3q-plan.json")["widths"] == planned["widths"]
    assert api.plan(folder, bits=1.5)["format"] == "pairs"


def test_measured_run_stores_a_measurement_that_plan_uses_for_its_format(trained, tmp_path):
    flags = "--bits", 2.2, "--format", "pairs", "--effort", "rtn", "--samples", 2
    run = runs.quantize(trained("m2"), tmp_path / "out", *flags)
    assert str(run.json("m3q-measurement.json")["widths"]) == "[1.5, 2, 2.5, 3, 4]"
    assert api.plan(run.folder, bits=2.2)["widths"] == api.plan(run.folder, plan=run.folder / "m3q-plan.json")["widths"]
    assert api.plan(trained("m2"), bits=3, format="pairs")["curve"]
    assert api.plan(trained("m2"), bits=3)["curve"] is None


def test_rehearsal_takes_the_format_of_a_plan_file(trained, tmp_path):
    (tmp_path / "plan.json").write_text("{expert_format: 'pairs', bits: 1.5}")
    assert api.rehearse(trained("m2"), plan="plan.json", effort="rtn", device="cpu")["expert_bits"] == 1.5


def test_plan_file_keeps_the_format_and_pins_half_steps(trained, tmp_path):
    (tmp_path / "pins.json").write_text("{expertFormat: 'PAIRS', bits: 2, layers: {'0': 2.5}}")
    assert api.plan(trained("m2"), plan="pins.json", output="out.json")["widths"] == {"1.5": 0.5, "2.5": 0.5}
    assert api.plan(trained("m2"), plan="out.json")["format"] == "pairs"
    with pytest.raises(api.InputError, match=r"--format is int, but out\.json says pairs"):
        api.plan(trained("m2"), plan="out.json", format="int")
    with pytest.raises(api.InputError, match="auto-round tunes only int"):
        api.quantize(trained("m2"), plan="out.json", engine="auto-round")
    api.plan(trained("m2"), bits=3, format="INT", output="int.json")
    assert "expert_format" not in (tmp_path / "int.json").read_text()


def test_measurement_serves_only_its_own_format(trained, tmp_path):
    costs = even_costs((0, 1), 8, BIT_WIDTHS)
    Measurement({"expert_format": "pairs"}, costs, BIT_WIDTHS).save(tmp_path / "costs.json")
    curve = api.plan(trained("m2"), bits=3, format="pairs", measurement="costs.json")["curve"]
    assert (curve[0]["expert_bits"], curve[-1]["expert_bits"]) == (1.5, 4)
    assert curve[0]["loss"] == pytest.approx(4**2.5 * curve[-1]["loss"])
    with pytest.raises(api.InputError, match="another format"):
        api.plan(trained("m2"), bits=3, measurement="costs.json")


def test_checkpoints_own_measurement_is_passed_over_for_another_format(editable):
    folder = editable("m2")
    Measurement({}, even_costs((0, 1), 8)).save(folder / "m3q-measurement.json")
    assert api.plan(folder, bits=3)["curve"]
    assert api.plan(folder, bits=3, format="pairs")["curve"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 3, "format": "nvfp4"}, "--format is 'nvfp4'. Use pairs, int or trellis"),
        ({"bits": 3, "format": ""}, "--format is ''"),
        ({"bits": 1.8, "format": "int"}, "from 2 to 8"),
        ({"bits": 0}, "from 2 to 8"),
        ({"bits": 4.5, "format": "pairs"}, "from 1.5 to 4"),
    ],
)
def test_budget_outside_the_format_is_refused(trained, settings, message):
    with pytest.raises(api.InputError, match=message):
        api.plan(trained("m2"), **settings)


def test_experts_must_be_whole_blocks_of_the_format(trained, monkeypatch):
    monkeypatch.setattr(Pairs, "rows", 4096)
    with pytest.raises(api.InputError, match=r"expert gate .* blocks of 4096 × 32.*--format int"):
        api.plan(trained("m2"), bits=3, format="pairs")


def test_mix_layer_promises_stock_vllm_only_for_a_format_that_it_reads(trained):
    words = "plan", trained("m3"), "--bits", 3, "--mix", "layer"
    assert "needs no plugin" in runs.command(*words).stderr
    assert "Stock vLLM cannot read pairs" in runs.command(*words, "--format", "pairs").stderr
