"""Whole runs on tiny models: what they write, and how good it is."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import host_memory
from m3q.configs.measurement import Measurement
from m3q.models.model import Model
from tests import runs, tiny
from tests.runs import quantize

QUANTIZED = re.compile(r"\.w[123]\.|put_linear|self_attn\.[qkvo]_proj|\.(gate|up|down)_proj")


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_tuning_beats_plain_rounding_as_outsiders_read_it(trained, tmp_path, family):
    source, flags = trained(family), ("--dense-bits", 4)
    tuned = quantize(source, tmp_path / "tuned", *flags, "--effort", "standard").folder
    plain = quantize(source, tmp_path / "plain", *flags, "--effort", "rtn", calibrated=False).folder
    assert runs.kl_from_source(source, tuned) < 0.75 * runs.kl_from_source(source, plain)


def test_transformers_with_auto_round_loads_the_granite_output(editable, tmp_path):
    # It computes in F16, so the experts must be loud enough for their rounding to show above that.
    source = editable("granite", lambda found: [found[name].mul_(256) for name in found if "output_linear" in name])
    output = quantize(source, tmp_path / "out", "--effort", "rtn").folder
    loader = [sys.executable, "-m", "tests.quantize.auto_round_loader", output, tmp_path / "logits.pt"]
    subprocess.run(loader, check=True, cwd=Path(__file__).parents[2])
    expected = runs.logits(runs.convert(output, tmp_path / "decoded", "bf16").folder, 2)
    miss, rounding = (
        (found - expected).abs().median() for found in (torch.load(tmp_path / "logits.pt"), runs.logits(source, 2))
    )
    assert miss < 0.2 * rounding


def test_auto_round_engine_tunes_the_same_plan(trained, tmp_path):
    source = trained("m3")
    plain = quantize(source, tmp_path / "plain", "--effort", "rtn", "--dense-bits", 4)
    theirs = quantize(source, tmp_path / "theirs", "--engine", "auto-round", "--plan", plain.folder / "m3q-plan.json")
    assert theirs.json("config.json") == plain.json("config.json")
    assert sum(theirs.manifest["layers"]["1"]["tokens"]) == 2 * 32 * 48
    assert runs.kl_from_source(source, theirs.folder) < 0.8 * runs.kl_from_source(source, plain.folder)


@pytest.mark.parametrize("family", ["m2", "m3"])
def test_every_source_tensor_is_packed_under_its_name_or_keeps_its_bytes(trained, tmp_path, family):
    before = runs.contents(trained(family))
    run = quantize(trained(family), tmp_path / "out")
    written = tiny.read(run.folder)
    assert run.json("model.safetensors.index.json")["weight_map"].keys() == written.keys()

    entries = run.json("config.json")["quantization_config"]["extra_config"]
    for name, tensor in tiny.read(trained(family)).items():
        if QUANTIZED.search(name) and "vision" not in name:
            module = name.removesuffix(".weight")
            assert entries[module]["bits"] == runs.bits_of(written, module)
            assert ".experts." in module or entries[module]["bits"] == 8
            del written[f"{module}.qweight"], written[f"{module}.qzeros"], written[f"{module}.scales"]
        else:
            kept = written.pop(name)
            assert kept.dtype == tensor.dtype and torch.equal(kept, tensor)
    assert {name.rpartition(".")[2] for name in written} == {"k_scale", "v_scale"}
    config = run.json("config.json")
    del config["quantization_config"]
    for part in (config, config.get("text_config", {})):
        part.pop("transformers_weights", None)
    assert config == json.loads(before["config.json"])
    assert runs.contents(trained(family)) == before


def test_printed_figures_follow_from_the_headers(trained, tmp_path):
    result = json.loads(quantize(trained("m3"), tmp_path / "out", "--json").stdout)
    tensors = tiny.read(tmp_path / "out")
    experts = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
    weights = 2 * 8 * 3 * 128 * 128
    code_bits = sum(tensor.numel() * 32 for name, tensor in experts.items() if name.endswith("qweight"))
    assert 3.15 < result["expert_bits"] == code_bits / weights <= 3.2
    assert result["stored_bits"] == 8 * sum(tensor.nbytes for tensor in experts.values()) / weights
    assert result["total_bytes"] == sum(tensor.nbytes for tensor in tensors.values())


def test_manifest_plan_and_measurement_record_the_run(trained, tmp_path):
    run = quantize(trained("m2"), tmp_path / "out", "--seed", 7)
    manifest = run.manifest
    assert manifest["source"]["name"] == str(trained("m2"))
    assert (manifest["settings"]["seed"], manifest["settings"]["effort"]) == (7, "fast")
    assert len(manifest["calibration"]["digest"]) == 64
    assert torch.__version__.startswith(manifest["versions"]["torch"])
    assert manifest["files"] == sorted(runs.contents(run.folder))
    for index, layer in manifest["layers"].items():
        assert layer["gate_up_bits"] == run.json("m3q-plan.json")["layers"][index]["gate_up"]
        assert sum(layer["tokens"]) == 2 * 32 * 48
        assert len(layer["output_error"]) == 8 and all(0 < error < 0.3 for error in layer["output_error"])
    assert sum(Measurement.load(run.folder / "m3q-measurement.json").layers[1].tokens) == 2 * 6 * 48
    assert "left" in run.stderr and "Next: m3q convert" in run.stdout


def test_mix_layer_gives_each_layer_one_width(trained, tmp_path):
    layers = quantize(trained("m3"), tmp_path / "out", "--mix", "layer", "--bits", 3.5).manifest["layers"]
    widths = [{*layer["gate_up_bits"], *layer["down_bits"]} for layer in layers.values()]
    assert sorted(widths, key=min) == [{3}, {4}]


def test_edited_plan_is_followed(trained, tmp_path):
    plan = {"format": "m3q-plan", "version": 1, "group_size": 32, "dense_bits": 16}
    plan["layers"] = {"0": {"gate_up": 2, "down": 3}, "1": {"gate_up": [8] + [2] * 7, "down": 4}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    tensors = tiny.read(quantize(trained("m2"), tmp_path / "out", "--plan", tmp_path / "plan.json").folder)
    names = ("0.block_sparse_moe.experts.5.w2", "1.block_sparse_moe.experts.0.w3", "1.block_sparse_moe.experts.1.w1")
    assert [runs.bits_of(tensors, f"model.layers.{name}") for name in names] == [3, 8, 2]
    assert tensors[f"model.layers.{names[0]}.scales"].shape == (4, 128)
    assert tensors["model.layers.0.self_attn.q_proj.weight"].dtype == torch.bfloat16


def test_expert_that_no_token_reaches_is_quantized_sensibly(editable, tmp_path):
    def shun(tensors):
        tensors["model.layers.1.block_sparse_moe.e_score_correction_bias"][3] = -1e4

    run = quantize(editable("m2", shun), tmp_path / "out")
    layer = run.manifest["layers"]["1"]
    assert layer["tokens"][3] == 0
    assert min(layer["gate_up_bits"][3], layer["down_bits"][3]) >= 3
    assert layer["weight_error"][3] < 0.15
    assert "No calibration token reached" in run.stdout


def test_routers_of_twelve_layers_keep_their_bytes(tmp_path):
    source = tiny.build(tmp_path / "source", tiny.m3_config(layers=12), steps=0)
    written = tiny.read(quantize(source, tmp_path / "out", "--samples", 2).folder)
    routers = {name: t for name, t in tiny.read(source).items() if re.search(r"moe\.(gate\.|e_score)", name)}
    assert len(routers) == 22
    assert all(written[name].dtype == torch.float32 and torch.equal(written[name], t) for name, t in routers.items())


def test_huge_activations_into_down_stay_finite(editable, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.post_attention_layernorm.weight"] *= 2.0**10
        tensors["model.layers.0.block_sparse_moe.gate.weight"] *= 2.0**-10
        for name in [name for name in tensors if "layers.0.block_sparse_moe.experts" in name and ".w2." in name]:
            tensors[name] = tensors[name] * 2.0**-8

    source = editable("m2", enlarge)
    model, peaks = tiny.load(source), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, given: peaks.append((given[0] @ experts.gate_up_proj[0].T).max()))
    model(input_ids=tiny.windows(2, 48, 5))
    assert peaks[0] ** 2 > 65504

    run = quantize(source, tmp_path / "out")
    assert all(tensor.float().isfinite().all() for tensor in tiny.read(run.folder).values())
    assert max(run.manifest["layers"]["0"]["output_error"]) < 0.5


def as_block_fp8(weight):
    scale = weight.abs().max().view(1, 1) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    blocks = [-(-size // 128) for size in weight.shape]
    return {"weight": codes, "weight_scale_inv": scale.expand(blocks)}, codes.float() * scale


def as_mxfp8(weight):
    exponents = weight.unflatten(1, (-1, 32)).abs().amax(-1).log2().ceil() - 8
    scales = exponents.exp2().repeat_interleave(32, 1)
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": (exponents + 127).to(torch.uint8)}, codes.float() * scales


def as_nvfp4(weight):
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
    from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

    overall = 2688 / weight.abs().max()
    group_scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 * overall).to(torch.float8_e4m3fn)
    scales = (group_scales.float() / overall).repeat_interleave(16, 1)
    packed = pack_fp4_to_uint8(FP4_E2M1_DATA.cast_to_fp4(weight / scales))
    parts = {"weight_packed": packed, "weight_scale": group_scales, "weight_global_scale": overall}
    return parts | {"input_global_scale": torch.tensor(1.0)}, unpack_fp4_from_uint8(packed, *weight.shape) * scales


@pytest.mark.parametrize(
    ("family", "experts", "others"),
    [("m2", as_block_fp8, as_block_fp8), ("m3", as_mxfp8, as_mxfp8), ("m3", as_nvfp4, as_mxfp8)],
)
def test_quantized_source_gives_the_result_of_its_decoded_twin(editable, tmp_path, family, experts, others):
    if experts is as_nvfp4:
        pytest.importorskip("compressed_tensors")

    def recode(tensors, decoded):
        for name in [name for name in tensors if re.search(r"\.w[123]\.|_proj\.", name) and "vision" not in name]:
            parts, values = (experts if ".experts." in name else others)(tensors.pop(name).float())
            parts = {"weight": values.bfloat16()} if decoded else parts
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}

    coded = editable(family, lambda t: recode(t, False), "coded", quantization_config={"quant_method": "fp8"})
    twin = editable(family, lambda t: recode(t, True), "twin")
    first, second = quantize(coded, tmp_path / "first"), quantize(twin, tmp_path / "second")
    assert first.manifest["layers"] == second.manifest["layers"]
    assert first.json("config.json") == second.json("config.json")
    shards = [
        {k: v for k, v in runs.contents(run.folder).items() if k.endswith("safetensors")} for run in (first, second)
    ]
    assert shards[0] == shards[1]
    assert bool(first.manifest["left_out"]) == (experts is as_nvfp4)


def test_f16_source_keeps_its_type_where_it_is_not_packed(editable, tmp_path):
    source = editable("m2", lambda t: t.update({k: v.half() for k, v in t.items() if v.dtype == torch.bfloat16}))
    run = quantize(source, tmp_path / "out")
    assert tiny.read(run.folder)["lm_head.weight"].dtype == torch.float16
    assert max(run.manifest["layers"]["1"]["output_error"]) < 0.3


def test_side_files_are_copied_or_listed_with_a_reason(editable, tmp_path):
    source = editable("m3")
    (source / "dspark").mkdir()
    (blob := tmp_path / "blobs" / ("a" * 40)).parent.mkdir()
    blob.write_text("terms")
    (source / "LICENSE").symlink_to(blob)  # as in the hub's cache
    kept, left = ["dspark/config.json", "dspark/model.safetensors"], ["hf_quant_config.json", "pytorch_model.bin"]
    for name in kept + left:
        (source / name).write_text(json.dumps({"file": name}))

    run = quantize(source, tmp_path / "out", "--effort", "rtn", calibrated=False)
    for name in [*kept, "LICENSE", "tokenizer.json", "chat_template.jinja"]:
        assert (run.folder / name).read_bytes() == (source / name).read_bytes()
        assert not (run.folder / name).is_symlink()
    assert sorted(run.manifest["left_out"]) == left
    assert not any((run.folder / name).exists() for name in left)
    assert Model.open(run.folder).checkpoint.total_bytes == run.manifest["total_bytes"]


def test_defaults_work_offline_in_an_empty_folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("m3q.cli.options.DEMO_MODEL", str(trained("granite")))
    result = runs.CliRunner().invoke(runs.app, ["quantize", "--bits", "3.2", "--samples", "4"])
    assert result.exit_code == 0, result.stderr
    assert "demo model" in result.stderr and "built-in corpus" in result.stderr
    assert (tmp_path / "tiny-granite-3.2bit/config.json").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_gpu_run_is_as_good_as_a_cpu_run(trained, tmp_path, family):
    source, flags = trained(family), ("--effort", "standard", "--dense-bits", 4)
    on_cpu = quantize(source, tmp_path / "cpu", *flags).folder
    on_gpu = quantize(source, tmp_path / "gpu", *flags, "--device", "cuda").folder
    assert runs.kl_from_source(source, on_gpu) < 1.5 * runs.kl_from_source(source, on_cpu)


@pytest.mark.gpu
def test_auto_round_engine_runs_on_a_gpu(trained, tmp_path):
    source = trained("m3")
    plain = quantize(source, tmp_path / "plain", "--effort", "rtn", "--device", "cuda").folder
    with torch.compiler.set_stance("force_eager"):  # compiling takes minutes, and benchmarks.tuning_step does it
        flags = "--engine", "auto-round", "--effort", "fast", "--device", "cuda"
        theirs = quantize(source, tmp_path / "theirs", *flags)
    assert runs.kl_from_source(source, theirs.folder) < runs.kl_from_source(source, plain)


def test_ten_times_the_layers_take_little_more_memory():
    flags = "--effort", "rtn", "--samples", 1, "--seq-len", 64  # all three passes; the benchmark adds the tuner
    shallow, deep = (host_memory.peak_bytes(layers, *flags) for layers in (2, 20))
    assert deep < 1.25 * shallow
