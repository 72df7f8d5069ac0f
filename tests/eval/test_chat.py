import json

import pytest
import torch

from m3q import api
from m3q.eval.chat import Sampling
from tests import runs, tiny
from tests.eval import tasks

WITH_REASONING = tasks.THINKING.replace("{{ m.content }}", "({{ m.reasoning_content }}){{ m.content }}")


def chat(folder, lines, *flags):
    result = runs.CliRunner().invoke(runs.app, list(map(str, ["chat", folder, "--device", "cpu", *flags])), input=lines)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.fixture
def scripted(monkeypatch):
    """`scripted(text)` makes that every reply, and returns the list that the prompts are put in."""

    def replying(text):
        tokenizer, prompts, left = tiny.tokenizer(), [], []

        def choose(self, tokens, logits, generator):
            if not left:
                prompts.append(tokenizer.decode(tokens))
                left.extend([*tokenizer(text)["input_ids"], tokenizer.eos_token_id])
            return left.pop(0)

        monkeypatch.setattr(Sampling, "choose", choose)
        return prompts

    return replying


def test_turns_equal_transformers_greedy_generation(trained):
    tokenizer, model, messages, expected = tiny.tokenizer(), tiny.load(trained("m2")), [], ""
    for line in ("def split(", "class Template:", "/clear", "import re"):
        if line == "/clear":
            messages.clear()
            continue
        messages.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            reply = tokenizer.decode(model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]).strip()
        messages.append({"role": "assistant", "content": reply})
        expected += reply + "\n"
    found = chat(trained("m2"), "def split(\n\nclass Template:\n/clear\nimport re\n", "--max-tokens", 12)
    assert found.stdout == expected and expected.strip() and "cut off after 12 tokens" in found.stderr


@pytest.mark.parametrize(
    ("family", "template", "text", "handed_back"),
    [
        ("m2", WITH_REASONING, "hm\n</think>\n\n好 <b", "[assistant](hm)好 <b</s>"),
        ("m3", tiny.CHAT_TEMPLATE, "<mm:think>hm</mm:think>好 <b", "<mm:think>\nhm\n</mm:think>\n\n好 <b</s>"),
        ("m3", tiny.CHAT_TEMPLATE, "</mm:think>好 <b", "[assistant]好 <b</s>"),
    ],
)
def test_reasoning_is_shown_apart_and_handed_back(editable, scripted, family, template, text, handed_back):
    ((folder := editable(family)) / "chat_template.jinja").write_text(template)
    prompts, found = scripted(text), chat(folder, "One\nTwo\n")
    assert found.stdout == "好 <b\n" * 2 and ("Reasoning: hm\n" in found.stderr) == ("hm" in text)
    assert handed_back in prompts[1]


def test_model_with_no_template_stops_at_the_users_turn_and_cannot_steer_the_terminal(editable, scripted):
    ((folder := editable("m2")) / "chat_template.jinja").unlink()
    prompts = scripted(" a\x1b[2J\nUser: b")
    assert chat(folder, "", "--prompt", "Hi", "--system", "Be brief.").stdout == "a\\x1b[2J\n"
    assert prompts == ["System: Be brief.\n\nUser: Hi\n\nAssistant:"]


def test_sampling_is_the_models_own_and_follows_the_seed(editable):
    def reply(config, **settings):
        (folder / "generation_config.json").write_text(json.dumps(config))
        return api.chat(folder, prompt="def ", max_tokens=12, device="cpu", **settings)["reply"]

    folder, hot = editable("m2"), {"do_sample": True, "temperature": 2}
    assert reply(hot, seed=1) == reply(hot, seed=1) != reply(hot, seed=2)
    assert reply(hot | {"top_k": 1}) == reply(hot | {"top_p": 1e-6}) == reply(hot, temperature=0) == reply({})
    with pytest.raises(api.InputError, match="top_p 7"):
        reply({"top_p": 7})


def test_model_that_does_not_fit_gets_a_serve_command_that_works(made, monkeypatch):
    monkeypatch.setattr("m3q.eval.chat.free_memory", lambda main, every_gpu: {main: 10**5})
    folder = made("m2", "mixed", "vllm-native")
    error = runs.command("chat", folder, "--prompt", "Hi", status=2).stderr
    assert "does not fit" in error and f"`m3q serve {folder}`" in error
    runs.command("serve", folder, "--print")
