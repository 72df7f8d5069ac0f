"""Reasoning, stop strings, token budgets and the numeric score."""

import json
from datetime import date
from decimal import Decimal

import pytest
from tokenizers.processors import TemplateProcessing

from m3q.eval.conversation import Conversation, Reply
from m3q.eval.tasks.harness import NUMERIC, stated_number
from tests import runs, tiny
from tests.eval import tasks


@pytest.fixture(params=["torch", "api"])
def replied(request, tmp_path, monkeypatch):
    """`replied(folder, text)` is gsm8k's result for a model that writes this, and is cut off unless it `ends`."""

    def result(folder, text, gold=18, ends=True):
        tokenizer = tiny.tokenizer()
        script = tokenizer(text)["input_ids"]
        flags = ["--data", tasks.gsm8k_folder(tmp_path / "data", 1, gold), "--num-fewshot", 0]
        flags += ["--reference", "none", "--max-tokens", len(script) + ends]
        script.append(tokenizer.eos_token_id)
        monkeypatch.setattr("m3q.eval.backends.local._Running.choose", lambda self, _: script[len(self.reply)])

        def respond(body):  # as a real server does, it stops at any stop string that it is given
            stops = [text.index(stop) for stop in body.get("stop", ()) if stop in text]
            return tasks.completion(text[: min(stops, default=None)], "stop" if ends or stops else "length")

        with tasks.server(respond) as (url, _):
            flags += ["--url", url] if request.param == "api" else []
            return runs.evaluate(folder, tmp_path / "out", "gsm8k", *flags)["results"]["gsm8k"]

    return result


@pytest.mark.parametrize(("family", "tag"), [("m2", "think"), ("m3", "mm:think")])
def test_stop_strings_fire_after_the_reasoning_and_not_inside(trained, replied, family, tag):
    result = replied(trained(family), f"<{tag}>a\n\nQuestion: b</{tag}>#### 18\n\nQuestion: c\n#### 7")
    assert [each["candidate"] for each in result["metrics"].values()] == [1, 1, 1]
    assert result["unfinished"]["candidate"] == 0


@pytest.mark.parametrize("opened_by_prompt", [False, True])
def test_reasoning_cut_short_is_not_credited(editable, replied, opened_by_prompt):
    folder = editable("m2")
    if opened_by_prompt:
        (folder / "chat_template.jinja").write_text(tasks.THINKING)
    result = replied(folder, ("" if opened_by_prompt else "<think>") + "maybe #### 18", ends=False)
    assert [each["candidate"] for each in result["metrics"].values()] == [0, 0, 0]
    assert result["unfinished"]["candidate"] == 1


@pytest.mark.parametrize(("text", "flexible", "numeric"), [("$29.00", 0, 1), ("290", 0, 0)])
def test_numeric_score_stands_beside_lm_evals(trained, replied, text, flexible, numeric):
    result = replied(trained("m2"), text, gold=29)
    assert result["metric"] == "exact_match,strict-match" and result["candidate"] == 0
    assert result["metrics"]["exact_match,flexible-extract"]["candidate"] == flexible
    assert result["metrics"][NUMERIC]["candidate"] == numeric


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *((text, 29) for text in ("$29.00", "**29**", r"\boxed{29}", "So 30-29.", r"\boxed{\$29} for 3 days")),
        ("290", 290),
        ("#### 1,234 in 2 steps", 1234),
        ("#### Step 1\nIt is 5.\n#### -7", -7),
        (r"$\boxed{70{,}000}$", 70000),
        ("3, 4, 5", 5),
        ("about .5", "0.5"),
        ("no idea", None),
        *(
            (text, 18)
            for text in (
                "#### Step 1: the eggs\nShe has 9.\n#### Step 2: the money\nThat makes $18.",
                "#### 1. The eggs\nShe has 9.\n\n#### 2. The money\nThat makes 18",
                "#### Step 3\n$$\\boxed{18}$$ for 9 eggs",
                "**Answer:** 18 dollars for 9 eggs",
                "The answer is 9 × 2 = 18 (she keeps 7). That is 126 a week.",
                "**Step 1:** 9 eggs.\nShe makes **$18** from her 16 eggs.",
                "**Step 2:** she makes 18",
                "She makes $18 (9 eggs at $2).",
                r"\boxed{\frac{36}{2}}",
                r"\boxed{\text{18 dollars}}",
            )
        ),
        (r"\boxed{70\,000}", 70000),
    ],
)
def test_stated_number(text, number):
    assert stated_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("settings", "is_numeric"),
    [
        ({}, True),
        ({"doc_to_target": 0, "process_results": "LABELS"}, False),
        ({"doc_to_target": 0, "doc_to_choice": "options"}, False),
        ({"doc_to_target": "{{ 7 if text|length < 36 else 'many' }}"}, False),
        ({"doc_to_target": "{{ '00' }}{{ text|length }}"}, False),
        ({"process_results": "LABELS"}, False),
    ],
    ids=["number", "placeholder, as ifeval's", "index of an option", "only some rows", "code", "label"],
)
def test_numeric_score_is_only_for_tasks_that_compare_numbers(trained, tmp_path, settings, is_numeric):
    plain = {"output_type": "generate_until", "doc_to_choice": None, "doc_to_target": "{{ text|length }}"}
    task = tasks.own_task(tmp_path, "own", 3, **plain | {"metric_list": [{"metric": "exact_match"}]} | settings)
    task.write_text(task.read_text().replace('"LABELS"', "!function labels.score"))
    (tmp_path / "labels.py").write_text("def score(row, replies): return {'exact_match': int(replies[0] == 'yes')}")
    with tasks.server(lambda _: tasks.completion("0")) as (url, _):
        report = runs.evaluate(trained("m2"), tmp_path / "out", task, "--url", url, "--reference", "none", "--limit", 1)
    assert (NUMERIC in report["results"]["own"]["metrics"]) == is_numeric


M2, M3 = ("<think>", "</think>"), ("<mm:think>", "</mm:think>")


@pytest.mark.parametrize(
    ("tags", "kind", "text", "answer"),
    [
        (M2, "opened", "7?\n</think>\n\n18", "18"),
        (M2, "opened", "<think>7?</think>18", "18"),
        (M2, "opened", "7?</think>\n\n    return 18", "    return 18"),
        (M2, "opened", "7?</think>Close it with </think>.", "Close it with </think>."),
        (M2, "opened", "7?</think>\n</think>\n18", "18"),
        (M2, "plain", "18\nQ: what is </think>?", "18"),
        (M3, "chat", "18", "18"),
        (M3, "chat", "</mm:think>18", "18"),
        (M3, "chat", "</mm:think><mm:think>7?</mm:think>18", "18"),
        (M3, "chat", "<think>\n7?\n</think>\n\n18", "18"),
        (M3, "chat", "7?</mm:think>18", "18"),
        (M3, "chat", "Sure. <mm:think>7?</mm:think>18", "Sure. 18"),
        (M3, "chat", "Sure. <mm:think>7?", ""),
        (M3, "chat", "<mm:think>Is </think> 18?</mm:think>No", "No"),
        (M3, "chat", "Close it with </think>.", "Close it with </think>."),
        (M3, "begun", "    return '</mm:think>'", "    return '</mm:think>'"),
        (None, "chat", "18, and then </think> 7", "18, and then </think> 7"),
    ],
)
def test_only_reasoning_is_cut_from_a_reply(tags, kind, text, answer):
    (tokenizer := tiny.tokenizer()).chat_template = tasks.THINKING if kind == "opened" else tiny.CHAT_TEMPLATE
    conversation = Conversation(tokenizer, tags, 100_000, None, date.today())
    turns = [{"role": "user", "content": "Hi"}, *[{"role": "assistant", "content": "def f():"}] * (kind == "begun")]
    asked = "Hi" if kind == "plain" else conversation.render(turns, add_generation_prompt=kind != "begun")
    assert conversation.read(conversation.prompt(asked, {"until": "\nQ:"}), Reply(text, False)).answer == answer


def test_only_a_reasoning_models_chats_get_the_large_budget():
    def budget(template, tags, as_chat=True):
        (tokenizer := tiny.tokenizer()).chat_template = template
        conversation = Conversation(tokenizer, tags, 100_000, None, date.today())
        text = conversation.render([{"role": "user", "content": "Hi"}]) if as_chat else "Hi"
        return conversation.prompt(text, {}).max_tokens

    m3_tags, m3_template = ("<mm:think>", "</mm:think>"), tiny.CHAT_TEMPLATE + "{# </mm:think> #}"
    assert budget(tasks.THINKING, ("<think>", "</think>")) == budget(m3_template, m3_tags) == 256 + 16_384
    assert budget(tiny.CHAT_TEMPLATE, None) == budget(m3_template, m3_tags, as_chat=False) == 256


def test_both_models_get_the_same_ids_with_one_bos(editable, made, tmp_path):
    reference, tokenizer = editable("m2"), tiny.tokenizer()
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.save_pretrained(reference)
    assert "<s>" in json.dumps(json.loads((reference / "tokenizer.json").read_text())["post_processor"])
    with tasks.server(lambda _: tasks.completion("")) as (url, seen):
        flags = "--data", tasks.gsm8k_folder(tmp_path / "data", 1), "--url", url, "--reference-url", url
        runs.evaluate(
            made("m2", "mixed"), tmp_path / "out", "gsm8k", *flags, "--reference", reference, "--api-model", "ours"
        )
    first, second = (request["prompt"] for request in seen)
    assert first == second and first[0] == bos and first.count(bos) == 1


def test_needle_is_at_the_asked_depths_and_lengths_and_is_scored(trained, tmp_path):
    def finds_it_in_the_first_half(body):
        text = tiny.tokenizer().decode(body["prompt"])
        at = text.index("\nThe code for the")
        return tasks.completion(text[at : text.index(".", at)] if at < 0.6 * len(text) else "1234567")

    with tasks.server(finds_it_in_the_first_half) as (url, seen):
        flags = "--url", url, "--reference", "none", "--context", "1k,3000", "--limit", 5
        results = runs.evaluate(trained("m3"), tmp_path / "out", "needle", *flags)["results"]
    assert {name: result["candidate"] for name, result in results.items()} == dict.fromkeys(
        ["needle", "needle_1024", "needle_3000"], 0.6
    )
    lengths = sorted(len(request["prompt"]) for request in seen)
    assert 1000 < lengths[0] <= lengths[4] <= 1024 and 2970 < lengths[5] <= lengths[9] <= 3000
