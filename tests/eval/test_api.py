"""Servers that fail, the cache, the gate and the report."""

import json
import re
import threading
from collections import Counter
from html.parser import HTMLParser

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from m3q.configs.card import SCORES_SECTION
from m3q.eval.backends.api import key_for
from m3q.eval.comparison import compare
from m3q.eval.report.card import add_scores
from m3q.eval.tasks.graded import Graded, Metric
from tests import runs, tiny
from tests.eval import tasks

KEY = "sk-not-for-reports"


@pytest.fixture
def gsm8k(made, tmp_path, monkeypatch):
    monkeypatch.setattr("m3q.eval.backends.api.PAUSES", (0.01, 0.01))
    monkeypatch.setenv("M3Q_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-alone")

    def run(url, *flags, count=6, status=0, checkpoint=None):
        given = "--data", tasks.gsm8k_folder(tmp_path / "data", count), "--num-fewshot", 0, "--url", url
        given += "--reference-url", url, "--reference-api-model", "original"
        return runs.evaluate(
            checkpoint or made("m2", "mixed"), tmp_path / "out", "gsm8k", *given, *flags, status=status
        )

    return run


def number_of(body):
    text = body["messages"][0]["content"] if "messages" in body else tiny.tokenizer().decode(body["prompt"])
    return int(re.search(r"What is (\d+)", text)[1])


def right_unless(wrong_in_candidate, wrong_in_reference=(), dress=""):
    def respond(body):
        number = number_of(body)
        is_wrong = number in (wrong_in_reference if body["model"] == "original" else wrong_in_candidate)
        return tasks.completion(f"{dress}#### {0 if is_wrong else 2 * number + 9}")

    return respond


def test_difference_flips_and_gate(gsm8k):
    with tasks.server(right_unless(range(12), [11, 12, 13])) as (url, _):
        passed = gsm8k(url, "--max-drop", 0.225, count=40)
        failed = gsm8k(url, "--max-drop", 0.2, count=40, status=1)
    result = passed["results"]["gsm8k"]
    assert (result["reference"], result["candidate"], result["lost"], result["gained"]) == (37 / 40, 28 / 40, 11, 2)
    assert result["delta"] == pytest.approx(-9 / 40) and result["verdict"] == "worse"
    assert passed["ok"] and "gate might go the other way" in passed["notes"][0]
    assert not failed["ok"] and "dropped by 0.225" in failed["failures"][0]


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": "temperature must be in (0, 1]"}),
        (422, {"detail": "invalid parameters"}),
        (200, {"choices": None, "base_resp": {"status_msg": "invalid params, Temperature"}}),
    ],
)
def test_server_that_refuses_a_temperature_of_0_is_told_another(gsm8k, refusal):
    with tasks.server(lambda body: right_unless([])(body) if body["temperature"] else refusal) as (url, seen):
        assert "a temperature of 0" in (error := gsm8k(url, count=1, status=2)["error"]) and "--temperature" in error
        for seed, asked in ((7, ["original", "the-model"]), (7, ["the-model"]), (8, ["original", "the-model"])):
            seen.clear()
            report = gsm8k(url, "--temperature", 0.6, "--seed", seed, count=1)
            assert [(body["model"], body["temperature"], body["seed"]) for body in seen] == [
                (m, 0.6, seed) for m in asked
            ]
            assert report["settings"]["seed"] == report["results"]["gsm8k"]["seed"] == seed
            if refusal[0] != 400:
                break


def test_gate_sees_a_loss_that_the_first_score_is_blind_to(gsm8k):
    def without_the_hashes(body):
        return tasks.completion(f"It is {2 * number_of(body) + 9 if body['model'] == 'original' else 0}")

    with tasks.server(without_the_hashes) as (url, _):
        assert "in exact_match,flexible-extract" in gsm8k(url, "--max-drop", 0.1, status=1)["failures"][0]
        assert gsm8k(url, "--max-drop", 0.1, "--metric", "strict-match")["ok"]


def test_candidates_server_is_asked_again_after_a_finished_run(gsm8k):
    wrong = []
    with tasks.server(right_unless(wrong)) as (url, seen):
        assert gsm8k(url, "--max-drop", 0.1)["ok"]
        wrong += range(6)
        assert not gsm8k(url, "--max-drop", 0.1, status=1)["ok"]
        assert [request["model"] for request in seen[12:]] == ["the-model"] * 6
        gsm8k(f"{url}?deployment=other")
        assert len(seen) == 30


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_broken_off_replies_are_retried_and_never_kept(gsm8k, reason):
    attempts, failing = Counter(), [9]

    def respond(body):
        attempts[key := (body["model"], number_of(body))] += 1
        is_broken = body["model"] == "original" and number_of(body) % 2 and attempts[key] <= failing[0]
        return tasks.completion("It", reason) if is_broken else right_unless([1, 3, 5])(body)

    with tasks.server(respond) as (url, _):
        assert reason in gsm8k(url, "--max-drop", 0.1, status=2)["error"]
        attempts.clear()
        failing[0] = 1
        assert gsm8k(url, "--max-drop", 0.1, status=1)["results"]["gsm8k"]["reference"] == 1


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"reasoning_content": "#### 9", "content": ""}, "stop"),
        ({"content": ""}, "stop"),
        ({"content": "#### 9"}, "content_filter"),
        ({"content": "No idea."}, "stop"),
    ],
)
def test_void_comparison_fails_the_gate_until_the_reference_is_mended(gsm8k, message, reason):
    is_mended = False

    def respond(body):
        choice = {"message": {"content": f"#### {2 * number_of(body) + 9}"}, "finish_reason": "stop"}
        is_sound = is_mended or body["model"] != "original"
        return 200, {"choices": [choice if is_sound else {"message": message, "finish_reason": reason}]}

    with tasks.server(respond) as (url, _):
        report = gsm8k(f"{url}/chat/completions", "--max-drop", 0.1, status=1)
        assert "cannot be judged" in report["failures"][0] and report["results"]["gsm8k"]["verdict"] == "unclear"
        is_mended = True
        assert gsm8k(f"{url}/chat/completions", "--max-drop", 0.1)["ok"]


def test_one_served_model_is_not_compared_with_itself(gsm8k):
    with tasks.server(right_unless([])) as (url, seen):
        respelt = url.replace("127.0.0.1", "localhost") + "/"
        error = gsm8k(url, "--reference-url", respelt, "--reference-api-model", "the-model", status=2)["error"]
    assert "compared with itself" in error and not seen


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com:443/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@other.example/v1", False),
        ("https://other.example\\@api.openai.com/v1", False),
        ("https://other.example?.api.openai.com/v1", False),
    ],
)
def test_openais_key_is_chosen_only_for_openai(monkeypatch, url, is_sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("M3Q_API_KEY", raising=False)
    assert key_for(url, "M3Q_API_KEY") == (KEY if is_sent else None)


def test_page_and_card_hold_no_address_or_local_path(gsm8k, made, tmp_path):
    folder = runs.edited(made("m2", "mixed"), tmp_path / "shared")
    (folder / "chat_template.jinja").write_text(tasks.THINKING)  # for a note that names both models
    with tasks.server(right_unless([2])) as (url, _):
        flags = "--api-model", "/home/me/model", "--reference", made("m2", None), "--update-card"
        assert gsm8k(url.replace("/v1", "/in-the-path/v1"), *flags, checkpoint=folder)["notes"]
    for text in ((folder / "README.md").read_text(), (tmp_path / "out/m3q-report.html").read_text()):
        assert not any(secret in text for secret in (str(tmp_path.parent), "/home/me", "in-the-path", KEY))


def test_report_replaces_only_what_m3q_wrote(gsm8k, made, tmp_path):
    out, logs = tmp_path / "out", tmp_path / "out/m3q-samples/candidate"
    with tasks.server(right_unless([])) as (url, seen):
        gsm8k(url, count=1)
        own = {logs / "samples_kept.jsonl": (logs / "samples_gsm8k.jsonl").read_text(), logs.parent / "notes.txt": "!"}
        for path, text in own.items():
            path.write_text(text)
        runs.evaluate(made("m2", "mixed"), out, "kl", "--limit", 1, "--seq-len", 16)
        assert {path: path.read_text() for path in logs.parent.rglob("*.*")} == own
        for path in (logs / "samples_gsm8k.jsonl", out / "m3q-report.html"):
            path.write_text("Mine.")
            assert f"did not write {path}" in gsm8k(url, status=2)["error"] and path.read_text() == "Mine."
    assert len(seen) == 2


def test_small_sample_is_called_too_small(gsm8k):
    with tasks.server(right_unless([0])) as (url, _):
        assert "6 is too small to tell" in gsm8k(url)["notes"][0]


def test_second_candidate_costs_half_and_other_settings_cost_all(gsm8k, made):
    with tasks.server(right_unless([])) as (url, seen):
        gsm8k(url)
        assert len(seen) == 12
        gsm8k(url, checkpoint=made("m2", "by layer"))
        assert [request["model"] for request in seen[12:]] == ["the-model"] * 6
        gsm8k(url, "--max-tokens", 9)
        assert len(seen) == 30
        gsm8k(url, "--fresh")
        assert len(seen) == 42


def test_interrupted_run_keeps_its_finished_samples(gsm8k, monkeypatch, tmp_path):
    monkeypatch.setattr("m3q.eval.backends.api._AT_ONCE", 1)
    monkeypatch.setenv("M3Q_CACHE", str(tmp_path / "cache"))
    broken = [4]

    def respond(body):
        return (503, {}) if body["model"] != "original" and number_of(body) in broken else right_unless([])(body)

    with tasks.server(respond) as (url, seen):
        assert "HTTP 503" in gsm8k(url, status=2)["error"]
        assert list(map(number_of, seen[6:])) == [0, 1, 2, 3, 4, 4, 4]
        answers = min(tmp_path.glob("cache/**/answers.jsonl"), key=lambda path: path.stat().st_size)
        answers.write_bytes(answers.read_bytes()[:-5])  # as if it had been killed while writing
        broken.clear()
        assert gsm8k(url)["results"]["gsm8k"]["candidate"] == 1
    assert list(map(number_of, seen[13:])) == [3, 4, 5]


@pytest.mark.parametrize(
    ("is_ruined", "flags", "asked"),
    [(False, (), [0, 2, 4, 5]), (True, (), [0, 2, 1, 3, 4, 5]), (True, ("--limit", 4), [0, 1, 2, 3])],
)
def test_gate_resumes_only_on_the_same_server_and_questions(gsm8k, monkeypatch, is_ruined, flags, asked):
    monkeypatch.setattr("m3q.eval.backends.api._AT_ONCE", 1)
    broken, wrong = [4], []

    def respond(body):
        return (503, {}) if body["model"] != "original" and number_of(body) in broken else right_unless(wrong)(body)

    with tasks.server(respond) as (url, seen):
        gsm8k(url, "--max-drop", 0.02, status=2)
        broken.clear()
        wrong += range(6 * is_ruined)
        before = len(seen)
        report = gsm8k(url, "--max-drop", 0.02, *flags, status=int(is_ruined))
    assert list(map(number_of, seen[before:])) == asked and report["results"]["gsm8k"]["candidate"] == 1 - is_ruined


def test_passing_faults_and_time_outs_are_retried(gsm8k):
    faults, is_over = iter(["slow", 429]), threading.Event()

    def respond(body):
        if (fault := next(faults, None)) == "slow":
            is_over.wait()
        return (fault, {}) if fault == 429 else right_unless([])(body)

    with tasks.server(respond) as (url, seen):
        assert gsm8k(url, "--timeout", 0.7, count=1)["results"]["gsm8k"]["candidate"] == 1
        is_over.set()
    assert len(seen) >= 4


def test_key_is_sent_and_never_written(gsm8k, tmp_path, monkeypatch):
    monkeypatch.setenv("M3Q_CACHE", str(tmp_path / "cache"))
    with tasks.server(right_unless([])) as (url, seen):
        report = gsm8k(f"{url}?token={KEY}")
    with tasks.server(lambda body: (401, f"bad key {KEY}") if body["authorization"] else right_unless([])(body)) as (
        url,
        refused,
    ):
        error = gsm8k(url, count=1, status=2)["error"]
    assert {(each["model"], each["authorization"]) for each in seen} == {
        ("the-model", f"Bearer {KEY}"),
        ("original", None),
    }
    assert len(refused) == 2 and "M3Q_API_KEY" in error
    assert not any(
        KEY.encode() in text for text in [*runs.contents(tmp_path).values(), json.dumps([report, error]).encode()]
    )


def test_chat_endpoint_gets_messages_and_its_reasoning_is_kept_apart(gsm8k):
    def respond(body):
        is_cut = number_of(body) == 0
        message = {"reasoning": "#### 9", "content": None if is_cut else f"#### {2 * number_of(body) + 9}"}
        return 200, {"choices": [{"message": message, "finish_reason": "length" if is_cut else "stop"}]}

    with tasks.server(respond) as (url, seen):
        result = gsm8k(f"{url}/chat/completions")["results"]["gsm8k"]
    assert seen[0]["path"] == "/v1/chat/completions"
    assert (result["candidate"], result["unfinished"]["candidate"]) == (5 / 6, 1)


@pytest.mark.parametrize(
    ("fields", "finish_reason", "score"),
    [({"reasoning": None}, "length", 0), ({}, "stop", 1)],
    ids=["cut short on a server with no parser", "reasoning withheld"],
)
def test_chat_content_with_no_tags_counts_only_if_it_ended(gsm8k, editable, fields, finish_reason, score):
    (reference := editable("m2")).joinpath("chat_template.jinja").write_text(tasks.THINKING)
    choice = {"message": {"content": "#### 9", **fields}, "finish_reason": finish_reason}
    with tasks.server(lambda _: (200, {"choices": [choice]})) as (url, _):
        result = gsm8k(f"{url}/chat/completions", "--reference", reference, count=1)["results"]["gsm8k"]
    assert (result["candidate"], result["unfinished"]["candidate"]) == (score, 1 - score)


def test_chat_endpoint_is_refused_a_reply_that_is_begun_for_the_model(trained, tmp_path):
    settings = {"output_type": "generate_until", "doc_to_choice": None, "doc_to_target": "text", "gen_prefix": "So"}
    task = tasks.own_task(tmp_path, "begun", 1, metric_list=[{"metric": "exact_match"}], **settings)
    with tasks.server(right_unless([])) as (url, seen):
        found = runs.evaluate(trained("m2"), tmp_path / "out", task, "--url", f"{url}/chat/completions", status=2)
    assert "ends in /v1" in found["error"] and not seen


@pytest.mark.parametrize(("status", "advice"), [(400, "--max-tokens"), (404, "/chat/completions")])
def test_refusal_by_the_server_comes_with_its_own_advice(gsm8k, status, advice):
    with tasks.server(lambda _: (status, "no")) as (url, _):
        assert advice in gsm8k(url, count=1, status=2)["error"]


def test_metric_is_chosen_by_name_and_checked_before_any_request(gsm8k):
    with tasks.server(right_unless([])) as (url, seen):
        assert "exact_match,flexible-extract" in gsm8k(url, "--metric", "flexible", status=2)["error"] and not seen
        assert gsm8k(url, "--metric", "numeric")["results"]["gsm8k"]["metric"] == "numeric,m3q"


def test_score_with_no_reference_shows_its_own_interval(trained, tmp_path):
    flags = "--tasks", "gsm8k", "--data", tasks.gsm8k_folder(tmp_path / "data"), "--reference", "none"
    with tasks.server(right_unless([])) as (url, _):
        printed = runs.command("eval", trained("m2"), *flags, "--num-fewshot", 0, "--url", url, "-o", tmp_path / "out")
    assert "1.000  0.610 to 1.000" in printed.stdout


def test_page_is_self_contained_and_keeps_text_as_text(gsm8k, made, tmp_path):
    class Page(HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.links, self.text = set(), [], ""

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            self.links += [value for name, value in attributes if name in ("src", "href")]

        def handle_data(self, data):
            self.text += data

    markup = "</pre><script>alert(1)</script>"
    odd = runs.edited(made("m2", "mixed"), tmp_path / "<iframe>")
    with tasks.server(right_unless([2], dress=markup)) as (url, _):
        gsm8k(url, "--reference", made("m2", None), checkpoint=odd)
    (page := Page()).feed((tmp_path / "out" / "m3q-report.html").read_text())
    assert not {"script", "iframe", "link"} & page.tags
    assert page.links and all(link.startswith("data:") for link in page.links)
    assert "context" not in page.text and "()" not in page.text
    assert f"{markup}#### 13" in page.text and f"{markup}#### 0" in page.text and "<iframe>" in page.text


def test_scores_join_the_model_card_once(gsm8k, made, tmp_path):
    folder = runs.convert(made("m2", "mixed"), tmp_path / "native").folder
    before = (folder / "README.md").read_text().partition("## Scores")[0].partition("\n---\n")[2]
    runs.evaluate(folder, tmp_path / "kl", "kl", "--limit", 1, "--seq-len", 32, "--update-card")
    head, _, tail = (folder / "README.md").read_text().rpartition("|\n")
    (folder / "README.md").write_text(f"{head}|\n\nThe owner's remark.\n{tail}")
    with tasks.server(right_unless([2])) as (url, _):
        for _ in range(2):
            gsm8k(url, "--update-card", checkpoint=folder)
    card = (folder / "README.md").read_text()
    scores = {(each.dataset_name, each.metric_name): each.metric_value for each in ModelCard(card).data.eval_results}
    assert scores["gsm8k (0-shot, chat, 6 samples)", "exact_match,strict-match"] == 0.8333
    assert [name for _, name in scores].count("kl_divergence") == card.count("{type: gsm8k,") == 1
    assert card.count("](m3q-kl.png)") == 1 and (folder / "m3q-kl.png").read_bytes().startswith(b"\x89PNG")
    assert before in card and card.count("## Scores") == 1 and "None have been" not in card
    assert card.count("`exact_match,strict-match` | 6 | 1.000 | 0.833 | -0.167") == card.count("`mean KL`") == 1
    assert "| 0-shot, chat |" in card and card.count("|\n\nThe owner's remark.\n") == 1
    runs.verify(folder)


def entry_of(name):
    results = {name: compare(Graded({name: Metric.share([True])}, []), None, None)}
    reference = {"name": name, "revision": "1", "adapter": None}
    return {"results": results, "reference": reference, "with_fp8_cache": [], "without_fp8_cache": []}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_card_keeps_every_byte_that_the_user_wrote(tmp_path, newline):
    (path := tmp_path / "README.md").write_bytes(
        head := "# Mine\n\n## Scores\n\nGood.\n\n\n".replace("\n", newline).encode()
    )
    add_scores(tmp_path, entry_of("first"))
    path.write_bytes(path.read_bytes() + (tail := "| `first` | by me |\n\n\nThe end".replace("\n", newline).encode()))
    for name in ("first", "second"):
        add_scores(tmp_path, entry_of(name))
    card = path.read_bytes().decode()
    assert SCORES_SECTION.sub("", card).encode() == head + newline.encode() + tail
    assert card.count("| `first` | `first` |") == card.count("| `second` | `second` |") == 1


def test_names_stay_text_in_the_model_card(tmp_path):
    for _ in range(2):
        add_scores(tmp_path, entry_of("a`|\n# <img src=x> [b](c)"))
    page = MarkdownIt().enable("table").render((tmp_path / "README.md").read_text())
    assert {*re.findall(r"<(\w+)", page)} == {"h2", "p", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.count("<td>") == page.count("<th>") and page.count("&lt;img src=x&gt; [b](c)</code>") == 3
