"""`--target nvfp4` and `mxfp4`, read back by compressed-tensors' decoders."""

import json
import shutil

import pytest
import torch

from tests import runs, tiny
from tests.runs import convert, verify

EXPERT = "model.layers.1.block_sparse_moe.experts.3"
RTN = ("--effort", "rtn")
IN_COMPRESSED_TENSORS = ("--dialect", "compressed-tensors")


def calibrated(source, output, target, *flags):
    return convert(source, output, target, "--calib", runs.windows_file(output.parent), *flags)


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
@pytest.mark.parametrize("dense", ["bf16", "mxfp8"])
@pytest.mark.parametrize("flags", [("nvfp4",), ("nvfp4", *IN_COMPRESSED_TENSORS), ("mxfp4",)], ids=" ".join)
def test_plain_rounding_needs_no_data_and_compressed_tensors_reads_it(made, tmp_path, family, dense, flags):
    run = convert(made(family, None), tmp_path / "out", *flags, *RTN, "--dense-format", dense)
    assert "Calibration" not in run.stderr and "W4A16" in run.stdout
    assert not verify(run.folder, "--source", made(family, None))["needs_plugin"]

    source, ours = tiny.read(made(family, None)), tiny.read(convert(run.folder, tmp_path / "bf16", "bf16").folder)
    theirs, stored = runs.decoded_by_compressed_tensors(run.folder), tiny.read(run.folder)
    assert ours.keys() == source.keys()
    for name, original in source.items():
        if "experts." in name.replace("shared_experts", "") or "put_linear" in name:
            assert 0.05 < relative_error(ours[name], original) < 0.15, name
        elif f"{name}_scale" in stored:
            assert 0 < relative_error(ours[name], original) < 0.04, name
        else:
            assert stored[name].dtype == original.dtype and torch.equal(stored[name], original), name
        if name in theirs:  # the library rounds to BF16 at each step
            torch.testing.assert_close(theirs[name].float(), ours[name].float(), rtol=2**-6, atol=0)
    assert any(name.endswith("index_q_proj.weight_scale") for name in stored) == (family == "m3" and dense == "mxfp8")


@pytest.mark.parametrize(("family", "target"), [("m2", "nvfp4"), ("m3", "mxfp4"), ("granite", "nvfp4")])
def test_tuning_beats_plain_rounding(made, tmp_path, family, target):
    source, decode = made(family, None), runs.decoded_by_compressed_tensors
    tuned = calibrated(source, tmp_path / "tuned", target, "--effort", "standard").folder
    plain = convert(source, tmp_path / "plain", target, *RTN).folder
    assert runs.kl_from_source(source, tuned, decode) < 0.7 * runs.kl_from_source(source, plain, decode)
    verify(tuned, "--source", source)


def test_gate_and_a_tenfold_up_share_one_global_scale(editable, tmp_path):
    source = editable("m2", lambda tensors: tensors[f"{EXPERT}.w3.weight"].mul_(10))
    output = calibrated(source, tmp_path / "out", "nvfp4", "--samples", 4).folder
    tensors, up = tiny.read(output), tiny.read(source)[f"{EXPERT}.w3.weight"]
    assert tensors[f"{EXPERT}.w1.weight_scale_2"] == tensors[f"{EXPERT}.w3.weight_scale_2"]
    assert tensors[f"{EXPERT}.w1.weight_scale_2"].item() == pytest.approx(up.abs().max().item() / 2688)

    doubled = runs.edited(output, tmp_path / "doubled", lambda found: found[f"{EXPERT}.w1.weight_scale_2"].mul_(2))
    assert f"{EXPERT}.w1.weight_scale_2" in verify(doubled, status=1)["problems"][0]


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_input_scales_follow_the_activations_even_of_an_expert_that_nothing_chose(editable, tmp_path, dialect):
    block = "model.layers.0.block_sparse_moe"
    source = editable("m2", lambda tensors: tensors[f"{block}.e_score_correction_bias"][5].fill_(-1e4))
    run = calibrated(source, tmp_path / "out", "nvfp4", *RTN, "--dialect", dialect, "--samples", 32)
    assert "W4A4" in run.stdout and run.manifest["layers"]["0"]["tokens"][5] == 0
    assert not verify(run.folder)["warnings"]

    model, seen = tiny.load(source), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, given: seen.append(given[:2]))
    with torch.no_grad():
        model(input_ids=tiny.windows(32, 48, 5))
    (inputs, choices), tensors = seen[0], tiny.read(run.folder)

    def peak(number, part):
        module = f"{block}.experts.{number}.{part}"
        scale = (
            tensors[f"{module}.input_scale"] if dialect == "modelopt" else 1 / tensors[f"{module}.input_global_scale"]
        )
        return scale.item() * 2688

    for number in range(8):
        gate, up = (inputs @ experts.gate_up_proj[number].T).chunk(2, dim=-1)
        peaks = (torch.nn.functional.silu(gate) * up).abs().amax(-1)
        assert peak(number, "w1") == peak(number, "w3") == pytest.approx(inputs.abs().max().item(), rel=1e-4)
        assert peak(number, "w2") == pytest.approx(peaks.max().item(), rel=0.2)
        assert (peaks[(choices == number).any(-1)] < 1.2 * peak(number, "w2")).all()


def test_bf16_routers_report_the_choices_that_change(editable, tmp_path):
    def crowd(tensors):  # so that rounding decides many choices
        tensors["model.layers.0.block_sparse_moe.gate.weight"].mul_(0.02).add_(0.02)
        tensors["model.layers.0.block_sparse_moe.e_score_correction_bias"].zero_()

    source = editable("m2", crowd)
    run = calibrated(source, tmp_path / "out", "mxfp4", *RTN, "--router-dtype", "bf16", "--samples", 32, "--json")
    report, tensors, block = json.loads(run.stdout), tiny.read(run.folder), "model.layers.0.block_sparse_moe"
    assert tensors[f"{block}.gate.weight"].dtype == torch.bfloat16
    assert tensors[f"{block}.e_score_correction_bias"].dtype == torch.float32
    assert report["routing_choices"] == 2 * 32 * 48 * 2
    assert f"change {report['routing_changed']} of" in report["notes"][0]

    model, choices = tiny.load(source), []
    moe = model.model.layers[0].mlp
    moe.experts.register_forward_pre_hook(lambda _, given: choices.append(given[1].tolist()))
    with torch.no_grad():
        for _ in range(2):
            model(input_ids=tiny.windows(32, 48, 5))
            moe.gate.weight.copy_(moe.gate.weight.bfloat16())
    changed = sum(len({*before} - {*after}) for before, after in zip(*choices, strict=True))
    assert run.manifest["layers"]["0"]["routing_changed"] == changed > 0


def test_quantized_input_is_replaced_by_its_original_or_warned_of(editable, made, tmp_path):
    source = editable("m2")
    packed = runs.quantize(source, tmp_path / "packed", *RTN, calibrated=False).folder
    (source / "generation_config.json").write_text("{}")  # it is still the same model
    (source / "chat_template.jinja").write_text("{{ messages }}")
    run, direct = convert(packed, tmp_path / "out", "nvfp4", *RTN), made("m2", None, "nvfp4", *RTN)
    assert "from its original" in run.stderr and "add up" not in run.stderr
    assert (run.folder / "model-00002-of-00003.safetensors").read_bytes() == (
        direct / "model-00002-of-00003.safetensors"
    ).read_bytes()

    stranger = runs.edited(packed, tmp_path / "stranger")
    assert "add up" in convert(stranger, tmp_path / "a", "nvfp4", *RTN).stdout
    tiny.save(source, {name: tensor * 2 for name, tensor in tiny.read(source).items()})
    assert "has changed" in convert(packed, tmp_path / "b", "nvfp4", *RTN).stderr
    shutil.rmtree(source)
    assert "add up" in convert(packed, tmp_path / "c", "mxfp4", *RTN).stderr


def test_fp4_input_keeps_its_codes_in_the_other_dialect(made, tmp_path):
    first = runs.edited(made("m3", None, "nvfp4", *RTN, "--dense-format", "mxfp8"), tmp_path / "first")
    run = calibrated(
        first, tmp_path / "out", "nvfp4", *IN_COMPRESSED_TENSORS, "--dense-format", "mxfp8", "--samples", 4
    )
    assert "add up" not in run.stderr
    before, after, module = tiny.read(first), tiny.read(run.folder), f"language_model.{EXPERT}.w2"
    assert torch.equal(after[f"{module}.weight_packed"], before[f"{module}.weight"])
    assert f"{module}.input_global_scale" in after
    verify(run.folder, "--source", first)


def test_killed_tuning_goes_on_to_the_same_bytes(trained, tmp_path, monkeypatch):
    flags = "nvfp4", "--calib", runs.windows_file(tmp_path), "--samples", 4, "--router-dtype", "bf16"
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, at="report-1.json")
        convert(trained("m2"), tmp_path / "out", *flags, status=1)
    resumed = convert(trained("m2"), tmp_path / "out", *flags)
    assert "Going on after layer 0" in resumed.stderr and "Measuring" not in resumed.stderr
    assert runs.contents(resumed.folder) == runs.contents(convert(trained("m2"), tmp_path / "unbroken", *flags).folder)


def test_measurement_is_shared_with_quantize_and_other_targets(trained, tmp_path):
    flags = "--calib", runs.windows_file(tmp_path), "--samples", 4
    assert "Measuring" in runs.quantize(trained("m2"), tmp_path / "integer", "--samples", 4, cache=True).stderr
    cached = convert(trained("m2"), tmp_path / "cached", "mxfp4", *flags)
    fresh = convert(trained("m2"), tmp_path / "fresh", "mxfp4", *flags, "--fresh")
    assert "Measuring" not in cached.stderr and "Measuring" in fresh.stderr
    torch.testing.assert_close(tiny.read(cached.folder), tiny.read(fresh.folder), rtol=0, atol=0)


def test_two_workers_write_what_one_does(trained, tmp_path):
    flags = "nvfp4", *RTN, "--calib", runs.windows_file(tmp_path), "--samples", 4
    one = convert(trained("m2"), tmp_path / "one", *flags)
    two = convert(trained("m2"), tmp_path / "two", *flags, "--device", "auto", "--devices", "cpu,cpu")
    torch.testing.assert_close(tiny.read(two.folder), tiny.read(one.folder), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["nvfp4", "mxfp4"])
def test_gpu_tuning_beats_plain_rounding(trained, tmp_path, target):
    source, decode, on_gpu = trained("m3"), runs.decoded_by_compressed_tensors, ("--device", "cuda")
    options = "--dense-format", "mxfp8", "--router-dtype", "bf16", "--effort", "standard"
    verify(calibrated(source, tmp_path / "full", target, *on_gpu, *options).folder, "--source", source)
    tuned = calibrated(source, tmp_path / "tuned", target, *on_gpu).folder
    plain = convert(source, tmp_path / "plain", target, *on_gpu, *RTN).folder
    assert runs.kl_from_source(source, tuned, decode) < 0.7 * runs.kl_from_source(source, plain, decode)
