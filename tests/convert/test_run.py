"""What every target shares: side files, the model card, defaults, resume, and the folders that it refuses."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests import runs, tiny
from tests.runs import convert, verify

RTN = ("--effort", "rtn")
TARGETS = [("vllm-native",), ("bf16",), ("nvfp4", *RTN), ("mxfp4", *RTN)]


@pytest.mark.parametrize("family", ["m2", "m3", "granite"])
def test_bf16_is_what_auto_round_decodes_and_transformers_loads_it(made, family):
    packed, decoded = made(family, "mixed"), made(family, "mixed", "bf16")
    found = tiny.read(decoded)
    assert found.keys() == tiny.read(made(family, None)).keys()
    for name, expected in runs.decoded_by_auto_round(packed).items():
        if name in found:
            assert torch.equal(found[name], expected.to(found[name].dtype)), name
    expected, found = (runs.logits(folder).log_softmax(-1) for folder in (made(family, None), decoded))
    assert 0 < (expected.exp() * (expected - found)).sum(-1).mean() < 0.01
    verify(decoded, "--source", packed)
    verify(decoded, "--source", made(family, None))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target[0])
def test_routers_and_side_files_arrive_unchanged_or_are_listed(editable, tmp_path, target):
    source = editable("m3")
    card = "---\nlicense: other\nlicense_name: minimax-community\n---\nThe source's card."
    files = {"LICENSE": "terms", "dspark/model.safetensors": "draft", "README.md": card, "old.bin": "pickle"}
    files["README.md.partial"] = "the name under which the card is written"
    for name, content in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    before = runs.contents(source)
    run = convert(source, tmp_path / "out", *target)

    after = runs.contents(run.folder)
    assert runs.contents(source) == before
    assert all(after[name] == before[name] for name in ("LICENSE", "dspark/model.safetensors", "tokenizer.json"))
    assert after["README.source.md"] == before["README.md"]
    assert run.manifest["left_out"].keys() == {"README.md", "README.md.partial", "old.bin"}
    assert "old.bin" in run.stdout and "old.bin" not in after
    assert sorted(after) == run.manifest["files"]
    ours = after["README.md"].decode()
    assert all(
        words in ours for words in ("minimax-community", "`LICENSE`", "vllm serve . --host 127.0.0.1", "old.bin")
    )
    assert str(tmp_path) not in ours

    tensors, originals = tiny.read(run.folder), tiny.read(source)
    for name in [name for name in originals if name.endswith(("moe.gate.weight", "correction_bias"))]:
        assert tensors[name].dtype == torch.float32 and torch.equal(tensors[name], originals[name])

    again = convert(run.folder, tmp_path / "again").folder
    assert (again / "README.source.md").read_text() == card
    assert "minimax-community" in (again / "README.md").read_text()
    verify(again, "--source", source)


def test_commands_take_this_folders_newest_output_and_say_so(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "No checkpoint was given" in runs.command("verify", status=2).stderr
    shutil.copytree(made("m2", "mixed"), "tiny-3.2bit")
    for target in ("vllm-native", "bf16"):
        assert f"takes {tmp_path}/tiny-3.2bit." in runs.command("convert", "--target", target).stderr
    for name in ("verify", "inspect"):
        assert "tiny-3.2bit-bf16" in runs.command(name).stderr


@pytest.mark.parametrize("recipe", ["mixed", "by layer"])
def test_failure_at_every_durable_step_loses_nothing(made, tmp_path, monkeypatch, recipe):
    source = made("m2", recipe)
    with monkeypatch.context() as patch:
        renames = runs.FailingRenames(patch, at=None)
        expected = runs.contents(convert(source, tmp_path / "unbroken").folder)
    messages = []
    for step in range(0, renames.count, 1 if recipe == "mixed" else 3):
        output = tmp_path / f"out-{step}"
        with monkeypatch.context() as patch:
            runs.FailingRenames(patch, at=step)
            convert(source, output, status=1)
        assert not (output / "config.json").exists()
        messages.append(convert(source, output).stderr)
        assert runs.contents(output) == expected, step
    assert any("3 of 3 shards were already finished" in message for message in messages)


def test_other_results_and_the_source_are_protected(made, tmp_path, monkeypatch):
    source = shutil.copytree(made("m3", "mixed"), tmp_path / "source")
    assert "never writes there" in convert(source, source, "bf16", "--overwrite", status=2).stderr
    original = made("m3", None)
    assert "never writes there" in convert(source, original / "inner", "nvfp4", *RTN, status=2).stderr
    assert not (original / "inner").exists()

    output = convert(source, tmp_path / "out", "nvfp4", *RTN).folder
    first = runs.contents(output)
    assert "already holds" in convert(source, output, "nvfp4", *RTN).stderr
    assert "--overwrite" in convert(made("m2", "mixed"), output, status=2).stderr
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, at="m3q-manifest.json")
        convert(made("m2", "mixed"), output, "vllm-native", "--overwrite", status=1)
    assert first.items() <= runs.contents(output).items()

    convert(made("m2", "mixed"), output, "vllm-native", "--overwrite")
    assert runs.contents(output) == runs.contents(made("m2", "mixed", "vllm-native"))


def test_result_that_fails_its_own_check_is_not_published(made, tmp_path, monkeypatch):
    monkeypatch.setattr("m3q.formats.pack_quantized.PackQuantized.constant_part", lambda *_: torch.tensor([1, 1]))
    assert "weight_shape" in convert(made("m2", "by layer"), tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out/config.json").exists()


def test_too_little_disk_is_refused_unless_shards_can_be_linked(made, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100_000))
    monkeypatch.setattr("m3q.convert.run.clone", lambda *_: False)
    assert "100.0 kB is free" in convert(made("m2", "mixed"), tmp_path / "out", status=2).stderr
    convert(shutil.copytree(made("m2", "mixed"), tmp_path / "source"), tmp_path / "out", "vllm-native", "--link")


def test_missing_template_is_warned_of_before_the_work(editable, tmp_path):
    (editable("m2") / "chat_template.jinja").unlink()
    run = convert(tmp_path / "source", tmp_path / "out")
    assert run.stderr.index("no chat template") < run.stderr.index("Writing")
    assert "no chat template" in run.stdout


@pytest.mark.parametrize(
    "flags",
    [
        ("vllm-native", "--router-dtype", "bf16"),
        ("bf16", "--dense-format", "mxfp8"),
        ("bf16", "--text-only"),
        ("mxfp4", "--dialect", "modelopt"),
    ],
)
def test_flag_that_the_target_cannot_honour_is_named(trained, tmp_path, flags):
    assert flags[1] in convert(trained("m3"), tmp_path / "out", *flags, status=2).stderr


def test_hub_id_works_from_the_cache_and_links_its_blobs(trained, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub/models--some--tiny", "c0ffee" + "0" * 34
    shutil.copytree(trained("m2"), repo / "blobs")
    (repo / "snapshots" / commit).mkdir(parents=True)
    for blob in (repo / "blobs").iterdir():
        (repo / "snapshots" / commit / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    packed = runs.quantize("some/tiny", tmp_path / "packed", *RTN, calibrated=False)
    assert (packed.manifest["source"]["name"], packed.manifest["source"]["revision"]) == ("some/tiny", commit)
    assert "its original, some/tiny" in convert(packed.folder, tmp_path / "fp4", "mxfp4", *RTN).stderr
    assert 'base_model: "some/tiny"' in (tmp_path / "fp4/README.md").read_text()
    native = convert("some/tiny", tmp_path / "native").folder
    shutil.rmtree(repo)
    verify(native, "--source", trained("m2"))


@pytest.mark.parametrize("conversion", [(), ("vllm-native",), ("bf16",), ("nvfp4", *RTN)], ids=str)
def test_inspect_agrees_with_the_tensors_and_the_manifest(made, conversion):
    folder = made("m3", "by layer", *conversion)
    report, tensors = json.loads(runs.command("inspect", folder, "--json").stdout), tiny.read(folder)
    manifest = json.loads((folder / "m3q-manifest.json").read_text())
    routed = sum(tensor.nbytes for name, tensor in tensors.items() if "moe.experts." in name)
    assert report["total_bytes"] == sum(t.nbytes for t in tensors.values()) == sum(report["bytes_by_role"].values())
    assert report["bytes_by_role"]["expert"] == routed
    assert report["stored_bits"] == pytest.approx(8 * routed / (2 * 8 * 3 * 128 * 128))
    assert report["expert_bits"] == {"bf16": 16, "nvfp4": 4}.get(conversion and conversion[0], 3.5)
    assert all(report[key] == pytest.approx(manifest[key]) for key in ("expert_bits", "stored_bits", "total_bytes"))
    assert report["layers"]["0"]["expert_bits"] is None
    assert "shared_expert" in runs.command("inspect", folder).stdout


def test_bf16_of_a_text_only_checkpoint_has_the_names_that_transformers_reads(made, tmp_path):
    decoded = convert(made("m3", "mixed", "vllm-native", "--text-only"), tmp_path / "out", "bf16").folder
    assert tiny.read(decoded).keys() == {name for name in tiny.read(made("m3", None)) if name.startswith("language")}


def test_fp4_from_the_original_keeps_what_the_given_checkpoint_changed(made, tmp_path):
    given = shutil.copytree(made("m3", "mixed", "vllm-native", "--text-only"), tmp_path / "given")
    (given / "chat_template.jinja").write_text("{{ messages }}")
    (given / "NOTICE").write_text("ours")
    run = convert(given, tmp_path / "out", "nvfp4", *RTN)
    assert "from its original" in run.stderr and not any("vision" in name for name in tiny.read(run.folder))
    assert all(
        (run.folder / name).read_text() == (given / name).read_text() for name in ("chat_template.jinja", "NOTICE")
    )
    assert f"--source {made('m3', None)}" in runs.command("verify", run.folder, "--source", given, status=2).stderr


@pytest.mark.parametrize("target", TARGETS[:3], ids=lambda target: target[0])
def test_stored_copy_of_a_tied_head_is_kept(editable, tmp_path, target):
    source = editable("granite", lambda found: found.update({"lm_head.weight": found["model.embed_tokens.weight"] * 2}))
    written = tiny.read(convert(source, tmp_path / "out", *target).folder)
    assert torch.equal(written["lm_head.weight"], tiny.read(source)["lm_head.weight"])
