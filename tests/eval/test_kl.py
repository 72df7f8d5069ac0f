import copy
import gc
import json
import math
import os
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from m3q.checkpoint.source import Source
from m3q.data import corpus
from m3q.data.corpus import shipped
from m3q.data.rows import Text
from m3q.eval import text
from m3q.eval.report import page
from m3q.models.ragged import RaggedModel
from tests import runs, tiny
from tests.eval import tasks
from tests.vllm.decoded import decoded_twin

FLAGS = "--limit", 3, "--seq-len", 100  # M3's indexer keeps two blocks of seven
# Like M3's, with one token for each thinking tag.
FRAMED = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.reasoning_content %}({{ m.reasoning_content }}{% endif %}"
    "{{ ')' * (m.role == 'assistant') }}{{ m.content }}</s>\n{% endfor %}"
)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(tiny.TRAINING_TEXT[2000:4000].strip())
    return tmp_path / "text.txt"


@torch.no_grad()
def whole_model_pass(folder, windows):
    """Log-probabilities, and each layer's output and routing choices."""
    model, outputs, choices = tiny.load(folder), [], []
    for name, module in model.named_modules():
        if type(module).__name__.endswith("DecoderLayer"):
            module.register_forward_hook(lambda _, given, output: outputs.append(output.flatten(0, 1)))
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, given: choices.append(given[1].tolist()))
    return model(input_ids=windows, use_cache=False).logits.log_softmax(-1), outputs, choices


@pytest.mark.parametrize("family", ["m3", "granite"])
@pytest.mark.usefixtures("no_plots")
def test_streamed_figures_equal_transformers(trained, made, tmp_path, text_file, family, monkeypatch):
    monkeypatch.setattr("m3q.eval.trace._LOGITS_AT_ONCE", 70 * tiny.VOCABULARY)
    result = runs.evaluate(made(family, "narrow"), tmp_path / "out", "kl", "--text", text_file, *FLAGS)["results"]["kl"]
    windows = torch.tensor(tiny.tokenizer()(text_file.read_text())["input_ids"][:300]).view(3, 100)
    twin = decoded_twin(trained(family), runs.edited(made(family, "narrow"), tmp_path / "copy"))
    (ours, our_outputs, our_choices), (theirs, outputs, choices) = (
        whole_model_pass(each, windows) for each in (twin, trained(family))
    )

    kl = (theirs.exp() * (theirs - ours)).sum(-1)
    assert [result["candidate"], result["p99"]] == pytest.approx([kl.mean().item(), kl.quantile(0.99).item()], rel=1e-2)
    assert result["top1_agreement"] == pytest.approx(
        (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(), abs=0.004
    )
    for role, logprobs in (("candidate", ours), ("reference", theirs)):
        loss = -logprobs[:, :-1].gather(2, windows[:, 1:, None]).mean()
        assert result["perplexity"][role] == pytest.approx(math.exp(loss), rel=1e-3)
    errors = [((a - b).norm(dim=1) / b.norm(dim=1)).mean().item() for a, b in zip(our_outputs, outputs, strict=True)]
    assert [layer["output_error"] for layer in result["layers"]] == pytest.approx(errors, rel=1e-2)
    changed = sum(len({*a} - {*b}) for a, b in zip(our_choices[-1], choices[-1], strict=True)) / 600
    assert result["layers"][-1]["routing_changed"] == pytest.approx(changed, abs=0.002)
    assert result["noise_floor"]["mean"] > 0 and 0 < result["noise_floor"]["layers"][0]["output_error"] < 0.02


def test_several_checkpoints_share_the_references_pass_and_survive_an_interruption(made, tmp_path, monkeypatch):
    layer, calls = RaggedModel.layer, []

    def counted(self, index):
        calls.append(index)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return layer(self, index)

    monkeypatch.setattr(RaggedModel, "layer", counted)
    first, second = made("m2", "mixed"), made("m2", "by layer")
    runs.evaluate(first, tmp_path / "out", "kl", *FLAGS, status=130)
    alone = runs.evaluate(first, tmp_path / "out", "kl", *FLAGS)
    assert calls == [0, 0, 0, 1, 1, 0, 1]  # the noise floor goes along with the reference
    both = runs.evaluate(first, tmp_path / "out", "kl", *FLAGS, second)
    assert len(calls) == 9 and both["results"] == alone["results"] != both["checkpoints"][1]["results"]
    assert "KL against size" in (tmp_path / "out" / "m3q-report.html").read_text()
    assert runs.evaluate(first, tmp_path / "out", "kl", *FLAGS, "--fresh")["results"] == alone["results"]


@pytest.mark.usefixtures("no_plots")
def test_a_layer_is_freed_before_the_next_is_read(made, tmp_path, monkeypatch):
    layer, weights = RaggedModel.layer, []

    def watched(self, index):
        assert not any(weight() is not None for weight in weights)
        found = layer(self, index)
        weights.extend(map(weakref.ref, found.module.parameters()))
        return found

    candidate = made("m3", "mixed")
    monkeypatch.setattr(RaggedModel, "layer", watched)
    gc.disable()  # the collector may come many layers late
    try:
        runs.evaluate(candidate, tmp_path / "out", "kl", *FLAGS)
    finally:
        gc.enable()
    assert weights


@pytest.mark.usefixtures("no_plots")
def test_bound_on_kl_is_a_gate(made, tmp_path):
    assert (
        "over the bound"
        in runs.evaluate(made("m2", "mixed"), tmp_path / "out", "kl", *FLAGS, "--max-drop", 1e-6, status=1)["failures"][
            0
        ]
    )
    assert runs.evaluate(made("m2", "mixed"), tmp_path / "out", "kl", *FLAGS, "--max-kl", 1)["ok"]


@pytest.mark.usefixtures("no_plots")
def test_notes_say_what_kl_ignores(made, tmp_path):
    with tasks.server(lambda body: tasks.completion(tiny.tokenizer().decode(body["prompt"]))) as (url, _):
        flags = "--limit", 1, "--seq-len", 16, "--context", 128, "--url", url, "--reference-url", url, "--max-drop", 0
        report = runs.evaluate(made("m2", "mixed"), tmp_path / "out", "kl,needle", *flags, "--api-model", "ours")
        assert (
            "not test the server"
            in runs.evaluate(made("m2", "mixed"), tmp_path / "out", "kl", *flags[6:], status=2)["error"]
        )
    assert report["ok"] and "ran in torch" in report["notes"][0] and "--max-kl does" in report["notes"][1]


@pytest.mark.parametrize("task", ["kl", "needle"])
def test_reference_too_large_to_download_is_refused_before_any_layer_runs(made, trained, tmp_path, monkeypatch, task):
    candidate, reference = made("m2", "mixed"), trained("m2")
    monkeypatch.setattr(Source, "missing_bytes", lambda self: 10**18 * (self.folder == reference))
    monkeypatch.setattr(Source, "is_complete", lambda self: self.folder != reference)
    monkeypatch.delattr(RaggedModel, "begin")
    assert "more on the disk" in runs.evaluate(candidate, tmp_path / "out", task, status=2)["error"]


@pytest.mark.usefixtures("no_plots")
def test_unquantized_checkpoint_is_its_own_reference(trained, tmp_path):
    report = runs.evaluate(trained("m3"), tmp_path / "out", "kl", "--limit", 1, "--seq-len", 32)
    assert report["results"]["kl"]["candidate"] == 0 and "indexer acts only past 32" in report["notes"][0]
    assert "its own reference" in report["notes"][1]
    assert json.loads((tmp_path / "out" / "m3q-report.json").read_text())["results"] == report["results"]


def test_default_text_is_apart_from_the_default_calibration():
    kinds = ("prose", "chats", "maths", "languages", "code", "records")
    calibration = json.dumps([list(corpus.written(kind)) for kind in kinds], ensure_ascii=False)
    for kind in ("prose", "chats", "tools", "languages"):
        for row in text.default_rows(kind):
            said = row.text if isinstance(row, Text) else " ".join(message["content"] for message in row.messages)
            assert not any(said[at : at + 40] in calibration for at in range(0, len(said) - 40, 20))
    assert not {*text.HELD_OUT_MODULES} & {*shipped._MODULES.split()}


def test_default_text_takes_its_kinds_in_turn():
    tokenizer = tiny.tokenizer()
    few, many = (text.default_text(tokenizer, count, 1024, 258, is_balanced=True) for count in (5, 1000))
    assert list(few.by_source) == ["prose", "chats", "tools", "languages", "code"] and many.windows[:5] == few.windows
    chat, tools, languages = map(tokenizer.decode, few.windows[1:4])
    assert "[assistant]" in chat and "<tool_call>" in tools and re.search("[一-鿿]{8}", languages)
    assert {*many.lengths} == {1024} and all(0.1 < marks.mean() < 0.3 for marks in many.by_source.values())


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (FRAMED, "(Hm.)Two.</s>)Four.</s>"),
        (None, "<think>\nHm.\n</think>\n\nTwo.\n\nFour.</s>"),
    ],
)
def test_assistant_tokens_are_those_that_the_model_writes(tmp_path, template, written):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = template
    turns = zip(["user", "assistant"] * 2, ["One?", "Two.", "Three?", "Four."], strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[1]["reasoning_content"] = "Hm."
    tasks.write_rows(path := tmp_path / "chat.jsonl", [{"messages": messages}])
    found = text.users_text([path], [text.text_windows(path, tokenizer, 1, 512, 258, [])])
    assert tokenizer.decode(np.roll(found.windows[0], -1)[found.predicts_assistant]) == written


@pytest.mark.usefixtures("no_plots")
def test_kl_by_source_and_on_assistant_tokens_equal_transformers(trained, editable, tmp_path):
    def coarser(tensors):
        tensors.update({name: (16 * w).round() / 16 for name, w in tensors.items() if ".w2." in name})
        tensors["lm_head.weight"] *= 0.9

    candidate, tokenizer = editable("m2", coarser), tiny.tokenizer()
    tasks.write_rows(
        chats := tmp_path / "a/rows.jsonl", [{"prompt": "import shlex, string", "completion": "x = 1" * 4}]
    )
    tasks.write_rows(code := tmp_path / "b/rows.jsonl", [{"text": tiny.TRAINING_TEXT[:600]}])
    flags = "--reference", trained("m2"), "--text", chats, "--text", code, "--text", chats, "--limit", 1
    result = runs.evaluate(candidate, tmp_path / "out", "kl", *flags)["results"]["kl"]

    def by_token(text):
        window = torch.tensor([tokenizer(text)["input_ids"][:512]])
        ours, theirs = (whole_model_pass(folder, window)[0] for folder in (candidate, trained("m2")))
        return (theirs.exp() * (theirs - ours)).sum(-1)[0]

    def figures(kl):
        return {"mean": pytest.approx(kl.mean().item(), rel=1e-3), "tokens": len(kl)}

    chat = by_token(f"<s>[user]import shlex, string</s>[assistant]{'x = 1' * 4}</s>")
    plain, assistant = by_token(tiny.TRAINING_TEXT[:600]), figures(chat[-22:-1])
    assert {key: result[key] for key in ("mean", "tokens")} == figures(torch.cat([chat, plain]))
    assert result["assistant"] == assistant
    assert result["by_source"] == {
        "a/rows.jsonl": figures(chat) | {"assistant": assistant},
        "b/rows.jsonl": figures(plain),
    }
    (by_token_file,) = Path(os.environ["M3Q_CACHE"]).rglob("*-by-token.safetensors")
    by_token_file.write_bytes(by_token_file.read_bytes()[:99])
    assert runs.evaluate(candidate, tmp_path / "out", "kl", *flags)["results"]["kl"] == result


def pruned(tensors):
    """As REAP does it: the experts that stay are numbered anew, and their router keeps their rows."""
    kept, before = [0, 2, 3, 5, 6, 7], dict(tensors)
    for name, weight in before.items():
        if found := re.search(r"experts\.(\d)\.", name):
            del tensors[name]
            if (number := int(found[1])) < len(kept):
                tensors[name] = before[name.replace(found[0], f"experts.{kept[number]}.")]
        elif name.endswith(("moe.gate.weight", "e_score_correction_bias")):
            tensors[name] = weight[kept]


def scales_moved(tensors):
    """From every norm into all that it feeds. Powers of two leave the arithmetic exact."""
    scales = 2.0 ** (torch.arange(128) % 5 - 2).bfloat16()
    for name in tensors:
        if re.search(r"(layernorm|model\.norm)\.weight", name):
            tensors[name] = tensors[name] / scales
        elif re.search(r"([qkv]_proj|w1|w3|gate|lm_head)\.weight", name):
            tensors[name] = tensors[name] * scales


def signs_flipped(tensors):
    """The simplest rotation of the residual stream."""
    for name in tensors:
        if re.search(r"(embed_tokens|layernorm|model\.norm|o_proj|w2)\.weight", name):
            tensors[name] = -tensors[name]


def test_pruned_rescaled_and_rotated_copies_are_compared_in_one_report(trained, editable, tmp_path, text_file):
    folders = [editable("m2", pruned, "$reap$", num_local_experts=6), trained("m2")]
    folders += [editable("m2", scales_moved, "moved/model"), editable("m2", signs_flipped, "rotated/model")]
    flags = "--tasks", "kl", "--text", text_file, *FLAGS, "--device", "cpu", "-o", tmp_path / "out"
    run = runs.command("eval", *folders, *flags, folder=tmp_path / "out")
    report = run.json("m3q-report.json")
    fewer, _, moved, rotated = (entry["results"]["kl"] for entry in report["checkpoints"])

    windows = torch.tensor(tiny.tokenizer()(text_file.read_text())["input_ids"][:300]).view(3, 100)
    ours, theirs = (whole_model_pass(folder, windows)[0] for folder in folders[:2])
    assert fewer["mean"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=1e-2)
    assert all(layer["routing_changed"] is None and layer["output_error"] > 0 for layer in fewer["layers"])
    assert moved["mean"] < 1e-9 and all(
        layer["output_error"] + layer["routing_changed"] < 1e-5 for layer in moved["layers"]
    )
    assert rotated["mean"] < 1e-9 and all(layer["output_error"] is None for layer in rotated["layers"])
    assert "routing is not compared" in report["notes"][0] and "another basis" in report["notes"][1]

    assert re.search(r"\$reap\$ +unquantized, 6 of 8 experts .*\n.*\n +moved/model +unquantized", run.stdout)
    labels = {label.get_text() for label in page.kl_against_size(report["checkpoints"]).axes[0].texts}
    assert labels >= {"$reap$\nunquantized, 6 of 8 experts", "rotated/model\nunquantized"}
    stranger = report["checkpoints"][1] | {"reference": report["checkpoints"][1]["reference"] | {"name": "other"}}
    legend = page.kl_against_size([*report["checkpoints"][1:], stranger]).legends[0].get_texts()
    assert len(legend) == 2 and legend[1].get_text() == "unquantized, from other"
    plot = tmp_path / "out/m3q-kl.png"
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert str(tmp_path) not in (tmp_path / "out/m3q-report.html").read_text()
    runs.command("eval", trained("m2"), *flags)
    assert not plot.exists()
    plot.write_text("the user's")
    assert "did not write" in runs.command("eval", *folders, *flags, status=2).stderr


def test_map_tells_apart_widths_that_m3q_never_writes():
    assert len({*page._colours_of([3.0625, 3.4375, 4, 6.5625]).values()}) == 4


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--limit", 0), "--limit is 0"),
        (("--seq-len", 5000), "takes 4,096 at most"),
        (("--text", "absent.txt"), "absent.txt: no such file"),
        (("--reference", "none"), "Name the original"),
        (("--backend", "api"), "--url"),
        (("--context", 512), "--context is for needle"),
        (("--max-kl", "nan"), "--max-kl is nan"),
        (("--metric", "p99"), "judged by its mean"),
        (("--temperature", -1), "--temperature is -1"),
        (("--cache", "fp8", "--url", "http://127.0.0.1:1/v1"), "cannot change the server"),
        (("--api-model", "name"), "needs --url"),
        (("--vllm-args", "--hf_token=secret"), "HF_TOKEN"),
    ],
)
def test_bad_flags_are_refused_and_leave_nothing(made, tmp_path, flags, named):
    assert named in runs.evaluate(made("m2", "mixed"), tmp_path / "out", "kl", *flags, status=2)["error"]
    assert not (tmp_path / "out").exists()


def test_wrong_or_lost_reference_is_refused(editable, trained, tmp_path):
    output = runs.quantize(editable("m2"), tmp_path / "q", "--effort", "rtn", calibrated=False).folder
    assert (
        "differ in shape"
        in runs.evaluate(output, tmp_path / "out", "kl", "--reference", trained("m3"), status=2)["error"]
    )
    assert "never writes there" in runs.evaluate(output, tmp_path / "source" / "report", "kl", status=2)["error"]
    shutil.rmtree(tmp_path / "source")
    assert "--reference" in runs.evaluate(output, tmp_path / "out", "kl", status=2)["error"]
