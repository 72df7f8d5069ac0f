"""Dense matrices at 5 and 6 bits, a quantized head and embedding, and `--dense-bits auto`."""

import json

import pytest
import torch

from m3q import api
from m3q.formats.table import INT
from m3q.models.model import Model
from m3q.models.roles import Kind, Role
from tests import runs, tiny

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
