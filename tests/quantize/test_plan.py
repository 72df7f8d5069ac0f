"""`m3q plan` in one format, and `quantize` on the same budgets. test_candidates.py leaves the format open."""

import json
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from m3q.configs.gpus import GIB
from m3q.configs.measurement import Measurement
from tests import real, runs, tiny
from tests.quantize.test_solve import layer_costs, random_costs


def plan(source, *flags, status=0):
    return json.loads(runs.command("plan", source, *flags, "--format", "int", "--json", status=status).stdout)


def tensor_bytes(folder):
    return sum(tensor.nbytes for tensor in tiny.read(folder).values())


@pytest.fixture
def config_of(tmp_path):
    """A folder with a real config, and nothing else."""

    def folder_of(name):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(real.config(name)))
        return tmp_path / name

    return folder_of


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_sizes_are_within_half_a_percent_of_the_files(trained, made, family):
    found = plan(trained(family), "--bits", 3.2)
    assert found["total_bytes"] == pytest.approx(tensor_bytes(made(family, "mixed")), rel=0.005)
    narrow = plan(trained(family), "--bits", 2.2, "--dense-bits", 2)
    assert narrow["total_bytes"] == pytest.approx(tensor_bytes(made(family, "narrow")), rel=0.005)
    for each in found["alternatives"] if family == "m3" else found["alternatives"][::2]:
        folder = made(family, None, each["target"], "--effort", "rtn", "--dense-format", each["dense_format"])
        assert each["total_bytes"] == pytest.approx(tensor_bytes(folder), rel=0.005)


def test_m3_on_two_96_gb_cards_gets_all_the_bits_that_fit(config_of):
    source, budget = config_of("MiniMax-M3"), ("--gpus", "2x96GB", "--context", 40960)
    found = plan(source, *budget)
    share = found["each_gpu"]
    assert found["fits"] and 3.2 < found["expert_bits"] < 3.4 and share["cache_tokens"] >= 40960
    assert share["kv_cache_bytes"] == (40960 + 128) * 60 * 2 * 2 * 128 * 2  # layers, K and V, two heads of four, BF16
    assert share["indexer_cache_bytes"] == (40960 + 128) * 57 * 128 * 2
    assert sum(share.values()) - share["cache_tokens"] == pytest.approx(0.978 * 94.9 * GIB, abs=2)
    assert not any(each["fits"] for each in found["alternatives"])
    assert "--tensor-parallel-size 2 --max-model-len 40960" in found["commands"]["serve"]
    assert not plan(source, *budget, "--bits", found["bits"] + 0.002, status=1)["fits"]
    for change, direction in ((("--cache", "fp8"), 1), (("--concurrency", 4), -1), (("--vision",), -1)):
        assert direction * (plan(source, *budget, *change)["expert_bits"] - found["expert_bits"]) > 0.02


@pytest.mark.parametrize(
    ("name", "gpus", "fp4_fits", "flags"),
    [
        ("MiniMax-M2.7", "2xRTX-PRO-6000", True, "--tensor-parallel-size 2 --max"),
        ("MiniMax-M2.7", "8xH100", True, "--tensor-parallel-size 8 --enable-expert-parallel"),
        ("MiniMax-M3", "1xB300", True, "127.0.0.1 --max"),
        ("MiniMax-M3", "3xH100", False, "--pipeline-parallel-size 3"),
    ],
)
def test_layout_and_fp4_alternative(config_of, name, gpus, fp4_fits, flags):
    found = plan(config_of(name), "--gpus", gpus)
    assert found["fits"] and found["alternatives"][0]["fits"] == fp4_fits and flags in found["commands"]["serve"]


@pytest.mark.parametrize(
    "budget", [("--gpus", "1xH100"), ("--gpus", "2x96GB", "--bits", 3.3, "--context", "64k"), ("--size", "120GB")]
)
def test_when_nothing_fits_each_way_out_that_is_named_does(config_of, tmp_path, budget):
    source = config_of("MiniMax-M3")
    advice = plan(source, *budget, "-o", tmp_path / "plan.json", status=1)["advice"]
    assert not (tmp_path / "plan.json").exists()
    for way in advice.partition("It would fit with ")[2].removesuffix(".").split(", or "):
        assert plan(source, *budget, *(way.split() if way.startswith("--") else ("--gpus", way)))["fits"]
    assert advice in runs.command("quantize", source, *budget, "-o", tmp_path / "out", status=2).stderr


def test_saved_measurement_of_m3s_size_solves_a_budget_and_plots_the_others(config_of, tmp_path):
    Measurement({}, random_costs(0, 57, 128)).save(tmp_path / "costs.json")
    flags = "--size", "170GiB", "--measurement", tmp_path / "costs.json", "-o", tmp_path / "plan.json"
    found = plan(config_of("MiniMax-M3"), *flags)
    assert 0.999 * 170 * GIB < found["total_bytes"] <= 170 * GIB
    points = sorted(
        [(p["total_bytes"], p["loss"]) for p in found["curve"]] + [(found["total_bytes"], found["predicted_loss"])]
    )
    assert [loss for _, loss in points] == sorted((loss for _, loss in points), reverse=True)
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag.endswith("svg")
    assert plan(config_of("MiniMax-M3"), "--plan", tmp_path / "plan.json")["total_bytes"] == found["total_bytes"]
    assert "other layers" in plan(config_of("MiniMax-M2.7"), *flags, status=2)["error"]


def test_the_commands_that_it_prints_make_what_it_promised(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = runs.quantize(trained("m3"), tmp_path / "first", "--samples", 4)
    size = first.manifest["total_bytes"] - 30_000
    found = plan(trained("m3"), "--size", f"{size} bytes", "-o", "plan.json")
    assert found["curve"], "the measurement in this folder is found"
    common = "--device", "cpu", "--calib", runs.windows_file(tmp_path), "--samples", 4, "--json"
    outputs = [
        json.loads(runs.command(*words, *common).stdout)
        for words in (shlex.split(found["commands"]["quantize"])[1:], ("quantize", trained("m3"), "--size", f"{size}b"))
    ]
    assert runs.contents(tmp_path / outputs[0]["output"])["m3q-plan.json"] == (tmp_path / "plan.json").read_bytes()
    assert outputs[0]["total_bytes"] == pytest.approx(found["total_bytes"], rel=0.005)
    assert 0.99 * size < outputs[1]["total_bytes"] <= size


def test_size_is_a_ceiling_even_with_a_draft_model_that_the_config_does_not_tell_of(editable, tmp_path):
    source = editable("m2", lambda tensors: tensors.update({"model.mtp.layers.0.weight": torch.ones(30_000)}))
    words = "quantize", source, "--size", "800kB", "--effort", "rtn", "-o", tmp_path / "out"
    assert 790_000 < tensor_bytes(runs.command(*words, folder=tmp_path / "out").folder) <= 800_000


def test_pins_hold_and_the_rest_of_the_budget_is_solved(trained, tmp_path):
    pins = [{"layers": 2, "experts": "0-1", "bits": 8}, {"role": "down", "layers": 1, "bits": 2}]
    pins += [{"role": "attention", "layers": 0, "bits": 16}, {"role": "shared_expert", "bits": 4}]
    (tmp_path / "pins.json").write_text(json.dumps({"format": "m3q-plan", "version": 1, "pins": pins}))
    run = runs.quantize(trained("m3"), tmp_path / "out", "--plan", tmp_path / "pins.json", "--samples", 4)
    tensors, layer = tiny.read(run.folder), "language_model.model.layers.{}.{}".format
    widths = {
        layer(2, "block_sparse_moe.experts.1.w3"): 8,
        layer(1, "block_sparse_moe.experts.5.w2"): 2,
        layer(2, "block_sparse_moe.shared_experts.up_proj"): 4,
        layer(1, "self_attn.q_proj"): 8,
    }
    assert {module: runs.bits_of(tensors, module) for module in widths} == widths
    assert layer(0, "self_attn.q_proj.weight") in tensors and 3.15 < run.manifest["expert_bits"] <= 3.2
    runs.verify(runs.convert(run.folder, tmp_path / "native").folder, "--source", trained("m3"))


def test_it_does_not_import_transformers(trained):
    program = (
        "import sys; from m3q.cli.app import app; app(standalone_mode=False); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, "plan", trained("m3"), "--gpus", "1xH100"], check=True)


@pytest.mark.parametrize("through_file", [True, False])
def test_next_command_keeps_each_stage_of_a_pipeline_within_its_gpu(config_of, tmp_path, through_file):
    source, gpus = config_of("MiniMax-M3"), ("--gpus", "3x80GB", "--context", "40k")
    found = plan(source, *gpus, *(("-o", tmp_path / "open.json") if through_file else ()))
    rising = {layer: layer_costs([1.03**layer] * 128, [1.03**layer] * 128, [999] * 128) for layer in range(3, 60)}
    Measurement({}, rising).save(tmp_path / "costs.json")
    budget = shlex.split(found["commands"]["quantize"])[3:-2]
    plan(source, *budget, "--measurement", tmp_path / "costs.json", "-o", tmp_path / "solved.json")
    solved = plan(source, *gpus, "--plan", tmp_path / "solved.json")
    assert solved["fits"] and solved["expert_bits"] == pytest.approx(found["expert_bits"], abs=0.001)
    assert 0 <= solved["each_gpu"]["spare_bytes"] < 20e6, "the stage that wants the most bits is filled to the brim"


def test_pins_that_overflow_one_stage_are_refused_though_their_mean_fits(config_of, tmp_path):
    (tmp_path / "pins.json").write_text('{pins: [{layers: "20-39", bits: 8}]}')
    words = "quantize", config_of("MiniMax-M3"), "--gpus", "3x96GB", "--plan", tmp_path / "pins.json"
    assert "too large for each of 3" in runs.command(*words, "-o", tmp_path / "out", status=2).stderr


def test_a_pipeline_gets_the_bits_that_its_folder_is_named_for(config_of):
    found = plan(config_of("MiniMax-M3"), "--gpus", "3x96GB", "--context", "100k")
    assert found["fits"] and found["expert_bits"] == pytest.approx(found["bits"], abs=0.001)
    assert found["commands"]["quantize"].endswith("-o MiniMax-M3-3x96GB"), "measuring will move bits to or from experts"
    found = plan(config_of("MiniMax-M3"), "--gpus", "3x96GB", "--context", "100k", "--dense-bits", 8)
    assert found["fits"] and found["expert_bits"] == pytest.approx(found["bits"], abs=0.001)
    assert found["commands"]["quantize"].endswith(f"-o MiniMax-M3-{found['bits']}bit")


def test_result_is_never_larger_than_a_source_that_fits_as_it_is(config_of):
    found = plan(config_of("MiniMax-M2.7"), "--gpus", "8xB300")
    assert found["source_fits"] and 0.99 < found["total_bytes"] / found["quantizing"]["source_bytes"] < 1
    assert not plan(config_of("MiniMax-M2.7"), "--gpus", "2x96GB")["source_fits"]


def test_no_command_quantizes_a_packed_checkpoint_or_one_that_is_gone(made, trained, tmp_path):
    assert shlex.split(plan(made("m2", "mixed"), "--bits", 3)["commands"]["quantize"])[2] == str(trained("m2"))
    strangers = shutil.copytree(made("m2", "mixed"), tmp_path / "packed", ignore=shutil.ignore_patterns("m3q-*"))
    adopted = runs.convert(strangers, tmp_path / "adopted").folder
    for folder in (strangers, adopted):
        found = plan(folder, "--bits", 3)
        assert found["fits"] and "packed" in found["advice"] and not any(found["commands"].values())
    shutil.rmtree(strangers)
    assert "is not here" in runs.command("plan", adopted, "--bits", 3).stdout


@pytest.mark.parametrize(
    ("gpus", "cache", "needs_triton"),
    [
        ("2xRTX-PRO-6000", "bf16", True),
        ("2xRTX-PRO-6000", "fp8", True),
        ("8x5090", "bf16", True),
        ("2xDGX-Spark", "bf16", True),
        ("8x4090", "fp8", True),
        ("8x3090", "bf16", False),
        ("4xH100", "fp8", False),
        ("1xB300", "fp8", False),
    ],
)
def test_m3s_attention_back_end_follows_the_card(trained, gpus, cache, needs_triton):
    command = plan(trained("m3"), "--gpus", gpus, "--cache", cache)["commands"]["serve"]
    assert ("--attention-backend TRITON_ATTN" in command) == needs_triton
    assert ("--nnodes 2" in command) == ("--gpu-memory-utilization 0.9 " in command) == ("Spark" in gpus)


@pytest.mark.parametrize("flag", ["--cache", "--indexer-cache"])
def test_cache_type_that_a_card_lacks_is_refused(trained, flag):
    assert f"Use {flag} bf16" in plan(trained("m3"), "--gpus", "8x3090", flag, "fp8", status=2)["error"]


@pytest.mark.parametrize("is_solved", [False, True])
def test_budget_survives_a_plan_file_and_a_flag_changes_only_its_own_part(trained, tmp_path, is_solved):
    Measurement({}, {n: layer_costs([1] * 8, [1] * 8, [9] * 8) for n in (1, 2)}).save(tmp_path / "costs.json")
    budget = "--gpus", "1x96GB", "--context", 3072, "--concurrency", 40, "--cache", "fp8", "--bits", 3
    file, costs = tmp_path / "plan.json", ("--measurement", tmp_path / "costs.json") * is_solved
    flags = plan(trained("m3"), *budget, *costs, "-o", file)["serve_flags"]
    runs.command("quantize", trained("m3"), "--plan", file, "--effort", "rtn", "-o", tmp_path / "out")
    assert shlex.split(runs.command("serve", tmp_path / "out", "--print").stdout)[3:] == flags
    assert plan(trained("m3"), "--plan", tmp_path / "out/m3q-plan.json")["serve_flags"] == flags
    load = plan(trained("m3"), "--plan", file, "--cache", "bf16", "--gpus", "2xH100")["gpus"]
    assert (load["count"], load["context"], load["concurrency"], load["caches"]) == (2, 3072, 40, ["bf16", "bf16"])


EDITS = {
    "a pin": lambda text: text.replace('"pins": []', '"pins": [{"layers": 1, "bits": 4}]'),
    "a comment": lambda text: f"// for the new server\n{text}",
    "a number": lambda text: text.replace('"bits": 3.5', '"bits": 3.4'),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_replaces_its_own_plan_until_that_is_edited(trained, tmp_path, edit):
    file = tmp_path / "plan.json"
    for bits in (3, 3.5):
        plan(trained("m2"), "--bits", bits, "-o", file)
    file.write_text(edited := EDITS[edit](file.read_text()))
    for budget in (("--bits", 3), ("--plan", file)):
        assert "edited since" in plan(trained("m2"), *budget, "-o", file, status=2)["error"]
    assert file.read_text() == edited


def test_it_replaces_its_own_plot_and_no_other(trained, tmp_path):
    Measurement({}, {n: layer_costs([1] * 8, [1] * 8, [9] * 8) for n in (1, 2)}).save(tmp_path / "costs.json")
    flags, plot = ("--measurement", tmp_path / "costs.json", "-o", tmp_path / "plan.json"), tmp_path / "plan.svg"
    assert [plan(trained("m3"), "--bits", bits, *flags)["plot"] for bits in (3, 4)] == [str(plot)] * 2
    plot.write_text("<svg>mine</svg>")
    assert plan(trained("m3"), "--bits", 3, *flags)["plot"] is None
    assert "plan.svg" in plan(trained("m3"), "--bits", 3, *flags, "--plot", plot, status=2)["error"]
    assert plot.read_text() == "<svg>mine</svg>"


def test_measurement_for_other_groups_is_not_taken_unasked(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = runs.quantize(trained("m2"), tmp_path / "out", "--effort", "rtn", "--group-size", 64).folder
    assert (
        not plan(trained("m2"), "--bits", 3)["curve"] and plan(trained("m2"), "--bits", 3, "--group-size", 64)["curve"]
    )
    assert "--group-size 64" in plan(output, "--bits", 3)["commands"]["quantize"]


def test_mix_layer_survives_a_plan_file_and_needs_no_plugin_on_m3(trained, tmp_path):
    found = plan(trained("m3"), "--bits", 3.5, "--mix", "layer", "-o", tmp_path / "plan.json")
    assert not any(each["fits"] for each in found["alternatives"]), "4 bits are over the ceiling"
    flags = "--plan", tmp_path / "plan.json", "--effort", "rtn", "-o", tmp_path / "out"
    runs.command("quantize", trained("m3"), *flags)
    assert not runs.verify(runs.convert(tmp_path / "out", tmp_path / "native").folder)["needs_plugin"]
    packed = runs.command("plan", trained("m3"), "--bits", 3.5, "--mix", "layer", "--dense-bits", 8)
    assert "needs m3q's vLLM plugin" in packed.stderr


@pytest.mark.parametrize(("flag", "name"), [("-o", "mine.svg"), ("--plot", "mine.png")])
def test_it_writes_over_no_other_kind_of_file(trained, tmp_path, flag, name):
    (tmp_path / name).write_text("mine")
    assert name in plan(trained("m2"), "--bits", 3, flag, tmp_path / name, status=2)["error"]
    assert (tmp_path / name).read_text() == "mine"
