"""M3.1-Flash's draft model in a budget. tests/vllm gives the flags to vLLM."""

import json
import shlex
import shutil

import pytest
import torch

from m3q import api
from m3q.configs.gpus import GIB
from m3q.errors import InputError
from m3q.models.draft import Draft
from m3q.models.sizes import Blueprint
from tests import real, runs, tiny
from tests.hub import REPO


def with_draft(folder, **changes):
    """Give the checkpoint a draft with the fields of M3.1-Flash's, and the sizes of its own layers."""
    model = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in model["text_config"].items() if "sparse" not in key and "freq" not in key}
    text |= {"num_hidden_layers": 5, "layer_types": ["sliding_attention"] * 5, "sliding_window": 4096}
    text |= {"dspark_block_size": 7, "dspark_markov_rank": 256, "dspark_use_dense_ffn": True}
    text |= {"dspark_ffn_hidden_size": text["dense_intermediate_size"], "dspark_target_layer_ids": [0, 1, 2, 3, 4]}
    config = model | {"architectures": ["DSparkMiniMaxDraftModel"], "text_config": text | changes}
    (folder / "dspark").mkdir()
    (folder / "dspark/config.json").write_text(json.dumps(config))
    tiny.save_file({"fc.weight": torch.ones(1)}, folder / "dspark/model.safetensors")
    return folder


@pytest.fixture
def flash(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(real.config("MiniMax-M3.1-Flash")))
    return with_draft(tmp_path)


def test_weights_are_the_published_2_3_gb_and_a_quarter_is_on_every_rank(flash):
    draft = Draft.beside(flash, Blueprint.of(real.config("MiniMax-M3.1-Flash")).architecture, "")
    assert [round(draft.weights_bytes(ranks) / 1e9, 2) for ranks in (1, 2)] == [2.30, 1.44]


def test_plan_counts_it_only_when_asked(flash):
    without, found = (api.plan(flash, gpus="2x96GB", format="int", draft=asked) for asked in (False, True))
    assert without["each_gpu"]["draft_bytes"] == 0 and "spec" not in without["commands"]["serve"]
    token_bytes = 60 * (2 * 2 + 1) * 128 * 2  # two key heads, two value heads and the indexer's, in BF16
    wanted = 1.44e9 + (4096 + 128 + 2 * 2048) * token_bytes + 0.5 * GIB
    assert found["each_gpu"]["draft_bytes"] == pytest.approx(wanted, rel=0.002)
    assert without["total_bytes"] - found["total_bytes"] == pytest.approx(2 * wanted, rel=0.05)
    assert "--draft" in shlex.split(found["commands"]["quantize"])
    with pytest.raises(InputError, match="cannot run the draft"):
        api.plan(flash, gpus="3x96GB", draft=True)


def test_it_follows_the_budget_to_the_serve_command(editable, tmp_path, hub):
    source, flag = with_draft(editable("m3")), "--speculative-config.method dspark"
    flags = "--effort", "rtn", "--gpus", "1xH100", "--draft"
    made = runs.quantize(source, tmp_path / "out", *flags, calibrated=False).folder
    native = runs.convert(made, tmp_path / "native").folder

    def printed(*words, status=0):
        run = runs.command("serve", native, "--print", *words, status=status)
        return run.stdout + run.stderr

    assert flag in printed() and flag in (native / "README.md").read_text() and "attention_backend" not in printed()
    assert flag not in printed("--no-draft") + printed("--gpus", 3) + printed("--", "-sc", '{"method": "ngram"}')
    shutil.rmtree(native / "dspark")
    assert "give --no-draft" in printed(status=2)
    hub.publish(source)
    assert api.plan(REPO, gpus="1xH100", draft=True)["each_gpu"]["draft_bytes"]


@pytest.mark.parametrize(
    ("changes", "fault"), [(None, "is missing"), ({"hidden_size": 64}, "this model's sizes"), ({"head_dim": 0}, "head")]
)
def test_draft_that_cannot_be_served_is_refused_before_any_work(editable, tmp_path, changes, fault):
    source = with_draft(editable("m3"), **changes) if changes else editable("m3")
    assert fault in runs.quantize(source, tmp_path / "out", "--draft", status=2).stderr
