"""Bad input is refused by name, with exit status 2 and nothing that looks finished."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests import runs
from tests.runs import quantize


@pytest.fixture
def no_weights_read(monkeypatch):
    monkeypatch.setattr("m3q.checkpoint.reader.Checkpoint.read", lambda *_, **__: pytest.fail("a weight was read"))


def refusal(source, output, *flags, **options):
    run = quantize(source, output, *flags, status=2, **options)
    assert not (output / "m3q-manifest.json").exists()
    assert "Traceback" not in run.stderr
    return run.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ("--bits", "0.5"),
        ("--bits", "nan"),
        ("--bits", "9"),
        ("--bits", "three"),
        ("--dense-bits", "7"),
        ("--group-size", "100"),
        ("--samples", "0"),
        ("--seq-len", "-1"),
        ("--seed", "-1"),
        ("--device", "tpu"),
        ("--device", "cuda:99"),
        ("--engine", "auto-round", "--effort", "rtn"),
    ],
)
def test_bad_flag_is_named(trained, tmp_path, no_weights_read, flags):
    assert flags[0] in refusal(trained("m2"), tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_empty_calibration_file_is_refused_before_weights_are_read(trained, tmp_path, no_weights_read):
    (tmp_path / "empty.jsonl").touch()
    assert "empty.jsonl" in refusal(
        trained("m2"), tmp_path / "out", "--calib", tmp_path / "empty.jsonl", calibrated=False
    )


@pytest.mark.parametrize("source", ["/no/such/folder", "nobody/no-such-model"])
def test_missing_source_is_named(tmp_path, source):
    assert source in refusal(source, tmp_path / "out")


def test_missing_tokenizer_is_named(editable, tmp_path, no_weights_read):
    source = editable("m2")
    (source / "tokenizer.json").unlink()
    assert "tokenizer.json" in refusal(source, tmp_path / "out", calibrated=False)


@pytest.mark.parametrize("effort", ["rtn", "fast"])
@pytest.mark.parametrize(
    "name",
    [
        "language_model.model.layers.2.block_sparse_moe.experts.7.w3.weight",
        "language_model.model.layers.2.self_attn.index_q_proj.weight",
        "language_model.lm_head.weight",
        "patch_merge_mlp.linear_1.bias",
    ],
)
def test_one_nan_is_refused_by_name(editable, tmp_path, name, effort):
    source = editable("m3", lambda tensors: tensors[name].view(-1)[-1].fill_(torch.nan))
    message = refusal(source, tmp_path / "out", "--effort", effort, "--seq-len", 16)
    assert name in message
    assert effort == "rtn" or "Tuning" not in message  # plain rounding has no pass before its own


def test_source_and_strangers_folders_are_never_written(editable, tmp_path, no_weights_read):
    source, other = editable("m2"), editable("m2", name="other")
    before = runs.contents(source)
    plain = ("--overwrite", "--effort", "rtn")
    assert "never writes there" in refusal(source, source, *plain, calibrated=False)
    assert "never writes there" in refusal(source, source / "inner", *plain, calibrated=False)
    assert "did not write" in refusal(source, other, *plain, calibrated=False)
    assert runs.contents(source) == runs.contents(other) == before


def test_packed_source_is_refused(trained, tmp_path):
    packed = quantize(trained("m2"), tmp_path / "packed", "--effort", "rtn", calibrated=False).folder
    assert "Quantize the original" in refusal(packed, tmp_path / "out")


def test_width_that_does_not_divide_names_the_group_size_that_works(tmp_path, no_weights_read):
    source = runs.tiny.build(tmp_path / "source", runs.tiny.m2_config(intermediate_size=192), steps=0)
    assert "--group-size 64" in refusal(source, tmp_path / "out")


def test_too_little_disk_or_memory_is_refused(trained, tmp_path, monkeypatch, no_weights_read):
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "1.0 kB is free" in refusal(trained("m2"), tmp_path / "out")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2000))
    # Other settings: a refused run leaves nothing that stands in their way.
    assert "2.0 kB is free" in refusal(trained("m2"), tmp_path / "out", "--samples", 4)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"version": 3}, (), "Upgrade m3q"),
        ({"format": "other"}, (), "not an m3q-plan file"),
        ({"dense_width": 4}, (), "unknown key 'dense_width'"),
        ({"layers": {"7": {"gate_up": 3, "down": 3}}}, (), "another model"),
        ({"layers": {k: {"gate_up": 5, "down": 3} for k in "01"}}, (), "layer 0, gate_up has 5"),
        ({"layers": {k: {"gate_up": 3, "down": [3, 3]} for k in "01"}}, (), "has 2 widths"),
        ({}, ("--bits", 2.5), "over --bits 2.5"),
        ({}, ("--dense-bits", 4), "--dense-bits is 4"),
        ({}, ("--mix", "layer"), "against --mix layer"),
    ],
)
def test_bad_plan_is_refused(trained, tmp_path, no_weights_read, changes, flags, message):
    plan = {"format": "m3q-plan", "version": 1, "group_size": 128, "dense_bits": 8}
    plan["layers"] = {layer: {"gate_up": 3, "down": 2} for layer in "01"}
    (tmp_path / "plan.json").write_text(json.dumps(plan | changes))
    assert message in refusal(trained("m2"), tmp_path / "out", "--plan", tmp_path / "plan.json", *flags)
