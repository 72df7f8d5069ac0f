"""Faults that users of other quantizers have met, where the right result spans several commands."""

import json
import math
import re

import pytest
import torch

from m3q.errors import InputError
from m3q.eval.tasks.harness import NUMERIC
from m3q.loaders.served_model import check_if_present
from tests import runs, tiny
from tests.eval import tasks
from tests.runs import convert, quantize, verify

EXPERT = "model.layers.1.block_sparse_moe.experts.3"
TARGETS = ("vllm-native", "bf16", "nvfp4", "mxfp4")
RTN = ("--effort", "rtn")


def test_every_target_verifies_with_an_expert_that_no_token_reaches(editable, tmp_path):
    source = editable(
        "m2", lambda found: found["model.layers.1.block_sparse_moe.e_score_correction_bias"][3].fill_(-1e4)
    )
    packed = quantize(source, tmp_path / "packed", "--samples", 4).folder
    for target in TARGETS:
        data = ("--calib", runs.windows_file(tmp_path), "--samples", 4) if "fp4" in target else ()
        run = convert(packed, tmp_path / target, target, *data)
        assert run.manifest["layers"]["1"]["tokens"][3] == 0
        verify(run.folder, "--source", source)


def test_fp8_weight_with_no_scale_is_refused(editable, tmp_path):
    source = editable(
        "m2", lambda found: found.update({f"{EXPERT}.w2.weight": torch.ones(128, 128).to(torch.float8_e4m3fn)})
    )
    assert f"{EXPERT}.w2.weight_scale_inv is missing" in quantize(source, tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_routers_of_twelve_layers_keep_their_bytes_in_every_target(tmp_path):
    source = tiny.build(tmp_path / "source", tiny.m3_config(layers=12), steps=0)
    routers = {name: t for name, t in tiny.read(source).items() if re.search(r"moe\.(gate\.|e_score)", name)}
    assert len(routers) == 22 and not any(torch.equal(t, t.bfloat16().float()) for t in routers.values())
    packed = quantize(source, tmp_path / "packed", *RTN, calibrated=False).folder
    for target in TARGETS:
        written = tiny.read(convert(packed, tmp_path / target, target, *(RTN if "fp4" in target else ())).folder)
        assert all(
            written[name].dtype == torch.float32 and torch.equal(written[name], t) for name, t in routers.items()
        )


def test_calibration_sees_the_clamped_activations_of_m3(editable, tmp_path):
    def enlarge(tensors):
        for name in [name for name in tensors if name.endswith(("w1.weight", "w3.weight"))]:
            tensors[name] = tensors[name] * 64

    flags = *RTN, "--calib", runs.windows_file(tmp_path), "--samples", 4
    tensors = tiny.read(convert(editable("m3", enlarge), tmp_path / "out", "nvfp4", *flags).folder)
    peaks = [scale.item() * 2688 for name, scale in tensors.items() if name.endswith("w2.input_scale")]
    assert peaks == pytest.approx([7 / (1 + math.exp(-1.702 * 7)) * (7 + 1)] * 16, rel=1e-3)


def test_counts_of_packed_templated_and_cut_rows_are_printed(trained, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    rows = [json.dumps(row) for row in (*[{"text": "ten tokens"}] * 9, chat, {"text": "long " * 20_000})]
    (tmp_path / "rows.jsonl").write_text("\n\n".join([rows[0], "\n".join(rows[1:])]))
    flags = *RTN, "--calib", tmp_path / "rows.jsonl", "--samples", 4, "--seq-len", 48
    said = quantize(trained("m2"), tmp_path / "out", *flags, calibrated=False).stderr
    assert "11 read, 1 blank skipped, 11 used (10 packed, 1 templated, 1 cut)" in said


@pytest.mark.parametrize("lost", [f"{EXPERT}.w1.scales", "model-00002-of-00003.safetensors"])
def test_verify_and_the_plugin_both_refuse_a_deleted_scale_or_shard(made, tmp_path, lost):
    is_shard = lost.endswith(".safetensors")
    folder = runs.edited(
        made("m2", "mixed", "vllm-native"), tmp_path / "damaged", None if is_shard else lambda t: t.pop(lost)
    )
    (folder / lost).unlink(missing_ok=not is_shard)
    assert f"{lost} is missing" in verify(folder, status=1)["problems"][0]
    with pytest.raises(InputError, match=f"{lost} is missing"):
        check_if_present(str(folder), None, json.loads((folder / "config.json").read_text()))


def test_numeric_score_accepts_three_spellings_of_29_and_not_290(trained, tmp_path):
    replies = ["$29.00", "**29**", r"\boxed{29}", "290"]

    def respond(body):
        return tasks.completion(replies[int(re.findall(r"What is (\d+)", tiny.tokenizer().decode(body["prompt"]))[-1])])

    with tasks.server(respond) as (url, _):
        flags = "--data", tasks.gsm8k_folder(tmp_path / "data", 4, gold=29), "--url", url, "--reference", "none"
        result = runs.evaluate(trained("m2"), tmp_path / "out", "gsm8k", *flags)["results"]["gsm8k"]
    scores = {name: each["candidate"] for name, each in result["metrics"].items()}
    assert scores == {"exact_match,strict-match": 0, "exact_match,flexible-extract": 0.5, NUMERIC: 0.75}
    assert result["candidate"] == 0
