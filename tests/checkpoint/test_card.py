"""An output is ready to upload, as huggingface_hub reads its card and checks its name."""

import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id

from m3q.checkpoint.card import _licence_fields, upload_command
from m3q.configs.card import without_scores
from m3q.eval.comparison import compare
from m3q.eval.report.card import add_scores
from m3q.eval.tasks.graded import Graded, Metric
from tests import runs
from tests.hub import REPO

LICENCE = {"license": "other", "license_name": "minimax-community", "license_link": "LICENSE"}


def test_card_has_the_hubs_metadata_and_the_way_to_serve(hub, editable, tmp_path):
    source = editable("m3")
    (source / "README.md").write_text("\n".join(["---", *(f"{k}: {v}" for k, v in LICENCE.items()), "---"]))
    hub.publish(source)
    packed = runs.quantize(REPO, tmp_path / "packed", "--effort", "rtn", calibrated=False).folder
    run = runs.convert(packed, tmp_path / "prêt; à", "vllm-native", "--text-only")

    for folder, task in ((packed, "image-text-to-text"), (run.folder, "text-generation")):
        card = ModelCard.load(folder / "README.md")
        about = {"base_model": REPO, "base_model_relation": "quantized", "pipeline_tag": task}
        assert card.data.to_dict() == LICENCE | about | {"library_name": "vllm", "tags": ["m3q"]}
        assert "pip install 'path/to/m3q[vllm]'" in card.text and "\nvllm serve " in card.text
        assert f", at {run.manifest['expert_bits']:.3g} bits" in card.text.strip().splitlines()[0]
    assert "where they can get m3q" in run.stdout
    assert shlex.split(run.stdout.splitlines()[-1].partition(": ")[2]) == ["hf", "upload", "pr-t", str(run.folder)]


def test_source_in_the_hubs_cache_is_the_base_model_and_another_folder_is_asked_for(trained, tmp_path):
    source = shutil.copytree(trained("m2"), tmp_path / "models--my-lab--M2.7/snapshots" / ("a" * 40))
    (source / "LICENSE").write_text("terms")
    card = ModelCard.load(runs.convert(source, tmp_path / "out").folder / "README.md")
    assert (card.data.base_model, card.data.license) == ("my-lab/M2.7", "other") and "pip install vllm\n" in card.text
    assert "base_model_relation" not in card.data.to_dict()  # nothing was quantized
    assert "base_model: OWNER/NAME" in runs.convert(trained("m2"), tmp_path / "plain").stdout


@pytest.mark.parametrize(
    ("text", "licence"),
    [
        ("\ufeff---\r\nlicense: 'mit' # since May\r\n---\r\nlicense: gpl", "mit"),
        ("---\nlicense:\n- mit\n---", "mit"),
        ("---\nlicense: {a: b}\n---", None),
        ("---\nlicense: " + "[" * 5000 + "\n---", None),
        ("---\nprose\n---", None),
    ],
    ids=["windows", "list", "mapping", "deep", "prose"],
)
def test_licence_is_read_as_yaml(tmp_path, text, licence):
    (tmp_path / "README.md").write_bytes(text.encode())
    assert _licence_fields(tmp_path / "README.md").get("license") == licence


@pytest.mark.parametrize("name", ["-rf", "a--b..c.git", "模型", "$(id) `x` *", "x" * 95 + ".y"])
def test_upload_command_has_a_valid_name_and_the_folder_as_one_word(name):
    _, _, repo, folder = shlex.split(upload_command(Path(name)))
    validate_repo_id(repo)
    assert Path(folder) == Path(name) and not folder.startswith("-")


def entry_of(task, marks):
    results = {task: compare(Graded({"acc": Metric.share(marks)}, []), None, None)}
    return {"results": results, "reference": None, "with_fp8_cache": [], "without_fp8_cache": []}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_model_index_has_each_tasks_latest_score(tmp_path, newline):
    (path := tmp_path / "README.md").write_bytes("---\nlicense: mit\n---\n".replace("\n", newline).encode())
    for task, marks in (("a", [True]), ("a: b\n---\n", [True]), ("1", [True]), ("a", [False]), ("1", [False])):
        add_scores(tmp_path, entry_of(task, marks))
    data = ModelCard.load(path).data
    assert {each.dataset_type: each.metric_value for each in data.eval_results} == {"a": 0, "a__b_---_": 1, "1": 0}
    assert len(data.eval_results) == 3 and data.license == "mit"
    assert b"model-index" not in without_scores(path.read_bytes())


@pytest.mark.parametrize("addition", ["- name: mine\n  results: []\n", "  - task: {type: mine}\n"])
def test_model_index_that_the_user_added_to_is_left_alone(tmp_path, addition):
    (path := tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    add_scores(tmp_path, entry_of("a", [True]))
    front = path.read_text().partition("\n---\n")[0] + f"\n{addition}---\n"
    path.write_text(front)
    add_scores(tmp_path, entry_of("a", [False]))
    assert path.read_text().startswith(front)
