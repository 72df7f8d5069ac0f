"""lm-eval's tasks through m3q, against lm-eval's own `hf` model."""

import json
import socket
import sys
from functools import partial

import pytest

from tests import runs, tiny
from tests.eval import tasks
from tests.vllm.decoded import decoded_twin


def stock(folder, task, task_folder=None, **settings):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(pretrained=tiny.load(folder), tokenizer=tiny.tokenizer(), backend="causal")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "add_env_info", lambda results: None)  # it runs pip
        return evaluator.simple_evaluate(
            model,
            tasks=[task],
            task_manager=TaskManager(include_defaults=False, include_path=task_folder),
            bootstrap_iters=0,
            **settings,
        )


@pytest.mark.parametrize(("family", "chat"), [("m2", True), ("granite", False)])
def test_gsm8k_equals_stock_lm_eval_sample_for_sample(trained, made, tmp_path, family, chat):
    import lm_eval.tasks

    data, candidate = tasks.gsm8k_folder(tmp_path / "data", count=4), made(family, "mixed")
    flags = "--data", data, "--max-tokens", 24, "--chat" if chat else "--no-chat"
    report = runs.evaluate(candidate, tmp_path / "out", "gsm8k", *flags)

    files = {split: str(data / f"gsm8k-{split}.jsonl") for split in ("train", "test")}
    config = {"task": "gsm8k", "include": f"{lm_eval.tasks.__path__[0]}/gsm8k/gsm8k.yaml", "dataset_path": "json"}
    config |= {"dataset_name": None, "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path / "arrow")}}
    (tmp_path / "gsm8k.yaml").write_text(json.dumps(config))
    twin = decoded_twin(trained(family), runs.edited(candidate, tmp_path / "copy"))
    for role, folder in (("reference", trained(family)), ("candidate", twin)):
        expected = stock(
            folder, str(tmp_path / "gsm8k.yaml"), apply_chat_template=chat, gen_kwargs={"max_gen_toks": 24}
        )
        found = tasks.sample_log(tmp_path / "out", "gsm8k", role)
        for key in ("prompt_hash", "resps", "filtered_resps", "exact_match"):
            assert [row[key] for row in found] == [row[key] for row in expected["samples"]["gsm8k"]]
        assert all(row["resps"][0][0] for row in found)
        assert report["results"]["gsm8k"][role] == expected["results"]["gsm8k"]["exact_match,strict-match"]


@pytest.mark.parametrize("free_bytes", [2**33, 0], ids=["held", "streamed"])
def test_log_likelihoods_equal_stock_lm_eval(trained, tmp_path, monkeypatch, free_bytes):
    monkeypatch.setattr("m3q.eval.backends.choice.free_memory", lambda main, every_gpu: {main: free_bytes})
    task = tasks.own_task(tmp_path, "going_on")
    report = runs.evaluate(trained("m2"), tmp_path / "out", task)
    expected = stock(trained("m2"), str(task))
    for found, wanted in zip(
        tasks.sample_log(tmp_path / "out", "going_on"), expected["samples"]["going_on"], strict=True
    ):
        assert [pair[0] for pair in found["filtered_resps"]] == pytest.approx(
            [p[0] for p in wanted["filtered_resps"]], abs=1e-3
        )
        assert [pair[1] for pair in found["filtered_resps"]] == [pair[1] for pair in wanted["filtered_resps"]]
    for metric in ("acc", "acc_norm"):
        assert (
            report["results"]["going_on"]["metrics"][metric]["candidate"]
            == expected["results"]["going_on"][f"{metric},none"]
        )


def test_perplexity_task_has_a_resampled_interval(trained, made, tmp_path):
    settings = {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "doc_to_choice": None,
    }
    task = tasks.own_task(tmp_path, "whole", count=32, metric_list=[{"metric": "byte_perplexity"}], **settings)
    result = runs.evaluate(made("m2", "mixed"), tmp_path / "out", task)["results"]["whole"]
    assert result["reference"] == pytest.approx(
        stock(trained("m2"), str(task))["results"]["whole"]["byte_perplexity,none"], rel=1e-4
    )
    assert result["interval"][0] < result["delta"] < result["interval"][1] and not result["higher_is_better"]


def test_groups_have_lm_evals_scores_and_only_the_outermost_is_judged(trained, made, tmp_path, monkeypatch):
    import lm_eval.tasks

    # Reading lm-eval's own thousands of task files would be most of this test.
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", partial(lm_eval.tasks.TaskManager, include_defaults=False))

    def group(name, members, by_size):
        aggregate = [{"metric": "acc_norm", "weight_by_size": by_size}]
        (path := tmp_path / f"{name}.yaml").write_text(
            json.dumps({"group": name, "task": members, "aggregate_metric_list": aggregate})
        )
        return path

    for name, count in {"a": 5, "b": 14, "c": 3}.items():
        tasks.own_task(tmp_path, name, count)
    group("inner", ["a", "b"], by_size=False)
    report = runs.evaluate(made("m2", "mixed"), tmp_path / "out", group("outer", ["inner", "c"], by_size=True))
    expected = stock(trained("m2"), "outer", tmp_path)["results"]
    assert {name: result["reference"] for name, result in report["results"].items() if name in ("inner", "outer")} == {
        name: pytest.approx(expected[name]["acc_norm,none"]) for name in ("inner", "outer")
    }
    assert report["results"]["outer"]["samples"] == 22 and len(report["results"]) == 5
    assert [note.partition(":")[0] for note in report["notes"]] == ["outer"]


def test_prompts_drawn_by_numpy_are_the_same_when_they_are_graded(trained, tmp_path):
    task = tasks.own_task(tmp_path, "drawn", 2, doc_to_text="DRAWN")
    task.write_text(task.read_text().replace('"DRAWN"', "!function drawn.text"))
    (tmp_path / "drawn.py").write_text("import numpy\ndef text(row): return f'{numpy.random.randint(10**9)}'")
    assert runs.evaluate(trained("m2"), tmp_path / "out", task)["results"]["drawn"]["samples"] == 2


def test_tag_is_found_by_name_with_local_files_for_each_config(trained, tmp_path):
    for config, count in (("ARC-Easy", 2), ("ARC-Challenge", 3)):
        row = {"question": "self.", "choices": {"text": ["lex", "token"], "label": ["A", "B"]}, "answerKey": "A"}
        for split in ("train", "validation", "test"):
            tasks.write_rows(tmp_path / "data" / config / f"{split}-00000-of-00001.jsonl", [row] * count)
    results = runs.evaluate(trained("m2"), tmp_path / "out", "ai2_arc", "--data", tmp_path / "data")["results"]
    assert {name: result["samples"] for name, result in results.items()} == {
        "ai2_arc": 5,
        "arc_easy": 2,
        "arc_challenge": 3,
    }


def test_ifeval_without_its_packages_names_the_extra(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "langdetect", None)
    tasks.write_rows(tmp_path / "data/train.jsonl", [{"prompt": "Go."}])
    error = runs.evaluate(trained("m2"), tmp_path / "out", "ifeval", "--data", tmp_path / "data", status=2)["error"]
    assert "pip install 'lm-eval[ifeval]'" in error and "rows" not in error


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import no_such_scorer", "`pip install no_such_scorer`"),
        ("import nltk; nltk.data.find('tokenizers/no_such_data')", "`python -m nltk.downloader no_such_data`"),
    ],
)
def test_what_only_scoring_needs_is_missed_before_any_reply(trained, tmp_path, monkeypatch, line, advice):
    monkeypatch.delattr("m3q.eval.backends.choice.Answerer.answer")
    (tmp_path / "scorer.py").write_text(f"def score(row, replies):\n    {line}\n")
    generating = {"output_type": "generate_until", "doc_to_choice": None, "metric_list": [{"metric": "acc"}]}
    task = tasks.own_task(tmp_path, "scored", 1, process_results="SCORE", **generating)
    task.write_text(task.read_text().replace('"SCORE"', "!function scorer.score"))
    assert advice in runs.evaluate(trained("m2"), tmp_path / "out", task, status=2)["error"]


def test_unreachable_hub_names_the_data_flag(trained, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("m3q.data.hub.PROBE_SECONDS", 0.2)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
        error = runs.evaluate(trained("m2"), tmp_path / "out", "gsm8k", status=2)["error"]
    assert "the hub" in error and "--data DIR" in error and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: (data / "gsm8k-train.jsonl").unlink(), "Add it as gsm8k-train.jsonl"),
        (lambda data: (data / "gsm8k-test.jsonl").write_text(""), "has no rows"),
        (lambda data: (data / "gsm8k-test.jsonl").write_text('{"q": 1}'), "fields of the rows"),
        (lambda data: (data / "gsm8k_test.json").write_text('{"q": 1}'), "same split"),
    ],
)
def test_faulty_data_folder_is_refused(trained, tmp_path, change, named):
    change(data := tasks.gsm8k_folder(tmp_path / "data"))
    assert named in runs.evaluate(trained("m2"), tmp_path / "out", "gsm8k", "--data", data, status=2)["error"]
