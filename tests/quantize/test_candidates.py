"""`m3q plan` with the format left open, and its figures on speed."""

import json
import shlex

import pytest
import torch

from m3q import api
from m3q.configs.gpus import Gpus
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.plan import GROUP_SIZES, INTEGER_BIT_WIDTHS
from m3q.errors import InputError
from m3q.formats import integer
from m3q.formats.table import INT, format_named
from m3q.kernels import tuning_torch
from m3q.quantize.candidates import carried_over, typical_errors
from tests import manual, real, runs, tiny


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def m3(tmp_path):
    return with_config(tmp_path / "M3", real.config(real.M3))


def with_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def measurement_of(key, sensitivities):
    rows = [[each * error for error in typical_errors(key, 128).values()] for each in sensitivities]
    gate_up = [[cost * format_named(key).gate_up_discount for cost in row] for row in rows]
    layers = dict.fromkeys((0, 1), LayerCosts([999] * len(rows), gate_up, rows))
    return Measurement({"expert_format": key}, layers, tuple(typical_errors(key, 128)))


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_integers_typical_errors_are_those_of_their_scale_search(group_size):
    groups = torch.randn(1, 512 // group_size, group_size, 256, generator=torch.Generator().manual_seed(1))
    for bits in INTEGER_BIT_WIDTHS:
        half = integer.half_ranges([bits], groups.device)
        scales = integer.best_scales(groups, torch.ones(groups.shape[:3]), half, 18, tuning_torch).unsqueeze(2)
        error = (groups - integer.nearest_codes(groups / scales, half) * scales).square().mean().item()
        assert INT.estimates(INT.scheme(bits, group_size)).squared_error == pytest.approx(error, rel=0.03)


def test_m3_on_two_96_gb_cards(m3):
    found = api.plan(m3, gpus="2x96GB", context="40k")
    integers, trellis = found["formats"]["int"], found["formats"]["trellis"]
    assert {key: found[key] for key in integers} == integers, "it is what quantize makes of the same flags"
    assert found["recommended"] == "trellis" and "--format trellis" in found["commands"]["quantize"]
    assert trellis["relative_loss"] == 1 and 1.7 < integers["relative_loss"] < 2.5
    assert trellis["stored_bits"] == pytest.approx(integers["stored_bits"], abs=0.05)
    slowest = (each["quantizing"]["seconds_range"][1] for each in (trellis, integers))
    assert next(slowest) / next(slowest) == pytest.approx(1.25, abs=0.001)

    at_8_bits = api.plan(m3, gpus="2x96GB", context="40k", dense_bits=8, format="int")
    assert max(integers["bytes_per_token"], trellis["bytes_per_token"]) <= 0.85 * at_8_bits["bytes_per_token"]
    assert found["dense_widths_assumed"] and not at_8_bits["dense_widths_assumed"]
    assert (found["dense_widths"]["head"], at_8_bits["dense_widths"]["head"]) == (8, 16)
    shown = runs.command("plan", m3, "--gpus", "2x96GB", "--context", "40k").stdout
    in_manual = manual.blocks(manual.ROOT / "docs/plan.md", "text")[0]
    assert in_manual.partition("\n")[2].partition("Quantizing")[0] in shown and "widths are assumed" in in_manual


@pytest.mark.parametrize("output", [None, "plan.json"])
def test_next_command_makes_the_recommended_plan(trained, tmp_path, output):
    found = api.plan(trained("m3"), size="900kB", output=output)
    planned = found["formats"]["trellis"]
    assert found["format"] == "int" and planned["dense_widths"]["head"] < 16
    words = shlex.split(found["commands"]["quantize"])
    runs.command(*words[1:], "--effort", "rtn", "--device", "cpu")
    made = api.plan(tmp_path / words[-1], plan=tmp_path / words[-1] / "m3q-plan.json")
    assert (made["format"], made["dense_widths"]) == ("trellis", planned["dense_widths"])
    assert made["bytes_per_token"] == pytest.approx(planned["bytes_per_token"], rel=0.005)
    tensors = tiny.read(tmp_path / words[-1])
    assert sum(each.nbytes for each in tensors.values()) == pytest.approx(planned["total_bytes"], rel=0.005)


def test_plan_file_is_for_integers_unless_the_format_is_named(trained, tmp_path):
    assert api.plan(trained("m2"), bits=3, output="open.json")["recommended"] == "trellis"
    derived = api.plan(trained("m2"), size="600kB", dense_bits=8, output="derived.json")
    assert derived["recommended"] == "int", "the file has the integers' mean width, and the trellis could have more"
    for name in ("open.json", "derived.json"):
        assert api.plan(trained("m2"), plan=name)["format"] == "int"


def test_budget_that_only_the_trellis_fits_says_so(m3):
    found = api.plan(m3, size="100GB")
    assert found["fits"] and found["format"] == found["recommended"] == "trellis" and found["expert_bits"] < 2
    assert not found["formats"]["int"]["fits"] and "Only trellis fits" in found["advice"]


def test_integers_are_recommended_where_the_trellis_is_worse_or_impossible(trained, tmp_path):
    widest = api.plan(trained("m2"), bits=8)
    assert widest["recommended"] == "int" and widest["formats"]["trellis"]["relative_loss"] > 1
    narrow = with_config(tmp_path / "narrow", real.config(real.M2) | {"intermediate_size": 192})
    found = api.plan(narrow, bits=3, group_size=64)
    assert found["recommended"] == "int" and "--format" not in found["commands"]["quantize"]
    assert found["formats"]["trellis"]["advice"] in runs.command("plan", narrow, "--bits", 3, "--group-size", 64).stdout


@pytest.mark.parametrize("settings", [{"format": "int"}, {"mix": "layer"}, {"plan": "pins.json"}], ids=str)
def test_format_that_the_user_has_settled_is_kept(trained, tmp_path, settings):
    (tmp_path / "pins.json").write_text("{pins: [{layers: 0, experts: 0, bits: 4}]}")
    found = api.plan(trained("m2"), bits=3, output="out.json", **settings)
    assert list(found["formats"]) == ["int"] and "trellis" not in (tmp_path / "out.json").read_text()


def test_second_budget_keeps_the_checkpoints_format_and_names_the_better_one(made):
    shown = runs.command("plan", made("m2", "mixed"), "--bits", 3).stdout
    assert "With --format trellis, it would lose less" in shown and "trellis" not in shown.partition("Next:")[2]


@pytest.mark.parametrize(("measured", "other"), [("int", "trellis"), ("trellis", "int")])
def test_sensitivities_carry_over_to_the_other_format(trained, tmp_path, measured, other):
    sensitivities = [1, 1, 1, 300, 1, 1, 1, 1]
    carried = carried_over(measurement_of(measured, sensitivities), other, 128)
    found, wanted = carried.layers[0], measurement_of(other, sensitivities).layers[0]
    assert found.gate_up[3] + found.down[3] == pytest.approx(wanted.gate_up[3] + wanted.down[3])

    measurement_of(measured, sensitivities).save(tmp_path / "costs.json")
    found = api.plan(trained("m2"), bits=3, measurement="costs.json", output="plan.json")
    integers, trellis = found["formats"]["int"], found["formats"]["trellis"]
    assert integers["measured_format"] == trellis["measured_format"] == measured
    assert integers["predicted_loss"] / trellis["predicted_loss"] == integers["relative_loss"] > 1
    written = json.loads((tmp_path / "plan.json").read_text())
    assert written.get("expert_format", "int") == found["format"] == found["recommended"] == measured
    assert written["layers"]["0"]["down"][3] > 3


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_bytes_per_token_are_those_of_the_tensors_that_a_token_reads(trained, made, family):
    config, tensors = json.loads((trained(family) / "config.json").read_text()), tiny.read(made(family, "mixed"))
    text, total = config.get("text_config", config), 0
    for name, tensor in tensors.items():
        if name.endswith("qzeros") or not ("language_model." in name or family != "m3"):
            continue
        size = 2 * tensor.numel() if name.endswith(".weight") and "moe.gate." not in name else tensor.nbytes
        if "embed_tokens" in name:
            size *= 1 / len(tensor) + (family == "granite")  # whose head is its embedding
        total += size * (text["num_experts_per_tok"] / text["num_local_experts"] if ".experts." in name else 1)
    assert api.plan(trained(family), bits=3.2)["bytes_per_token"] == pytest.approx(total, rel=0.005)


def test_only_tensor_parallelism_raises_the_ceiling(m3):
    def speedup(gpus):
        found = api.plan(m3, gpus=gpus, bits=3, format="int", context=128)
        return found["tokens_per_second_ceiling"] * found["bytes_per_token"] / 8e12

    assert speedup("1xB300") == pytest.approx(1) == speedup("3xB300")
    assert 1.9 < speedup("2xB300") < 2, "every rank reads the routers and the indexer's keys"
    assert 6 < speedup("8xB300") < 7.5, "and with four key heads, two ranks read each"


def test_unknown_bandwidth_gives_no_ceiling_and_says_how_to_get_one(trained):
    assert api.plan(trained("m2"), gpus="1x100GB")["tokens_per_second_ceiling"] is None
    assert "add its bandwidth" in runs.command("plan", trained("m2"), "--gpus", "1x100GB").stdout
    found = api.plan(trained("m2"), gpus="1x100GB @ 1.5 TB/s")
    assert found["tokens_per_second_ceiling"] == pytest.approx(1.5e12 / found["bytes_per_token"])


def test_bandwidth_is_the_cards_unless_it_is_given():
    cases = {"2x96GB": 1792e9, "2x96GB-sm90": None, "8xH100@2000GB/s": 2e12, "NVIDIA H100 80GB HBM3": 3.35e12}
    assert {text: Gpus.parse(text).bandwidth for text in cases} == cases
    assert Gpus.parse(Gpus.parse("2xH200").spelled_out).bandwidth == 4.8e12
    for text in ("2x96GB@0GB/s", "2x96GB@fast"):
        with pytest.raises(InputError, match="A bandwidth may follow"):
            Gpus.parse(text)


def test_width_that_only_the_trellis_has_is_planned_in_it(m3):
    found = api.plan(m3, bits=1.8)
    assert (found["recommended"], found["formats"]["int"]["fits"]) == ("trellis", False)
    assert "--format trellis" in found["commands"]["quantize"]
    with pytest.raises(InputError, match="from 2 to 8, or --format trellis"):
        api.plan(m3, bits=1.8, format="int")
    with pytest.raises(InputError, match=r"from 2 to 8\.$"):
        api.plan(m3, bits=1.2)
