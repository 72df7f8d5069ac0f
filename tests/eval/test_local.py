"""The torch back end: where layers go, and that it does not matter."""

import json
import os
import shutil
from dataclasses import replace
from datetime import date

import pytest
import torch

from m3q.checkpoint.source import Source
from m3q.configs.evaluation import Backend, Evaluation
from m3q.eval.backends.choice import Answerer
from m3q.eval.backends.local import LocalModel, Placement, generate, place
from m3q.eval.backends.server import cause_in, gpu_setting
from m3q.eval.conversation import Conversation, Prompt
from m3q.eval.models import EvalModel
from m3q.models.index import ModelIndex
from m3q.models.model import Model
from m3q.models.ragged import Run
from m3q.quantize.device import named_device
from tests import real, runs, tiny
from tests.eval import tasks

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
RUNS = [Run(tiny.windows(1, length, seed=length)[0].tolist()) for length in (90, 3, 40)]


def logprobs(folder, main, held, is_packed):
    model = LocalModel(Model.open(folder), Placement(main, held, is_packed, 0, 10**6))
    with torch.inference_mode():
        return model.logits(torch.cat(model.final_hidden(RUNS))).log_softmax(-1).cpu(), model


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize(
    ("family", "made_as"), [("m3", ("mixed",)), ("granite", ("mixed",)), ("m2", ("by layer, dense 8", "vllm-native"))]
)
def test_packed_held_and_streamed_layers_agree(made, family, made_as, device):
    folder = made(family, *made_as)
    expected, _ = logprobs(folder, CPU, {}, False)
    for is_packed, held in ((True, {0: device, 1: device}), (False, {1: device}), (True, {0: CPU, 1: device})):
        found, model = logprobs(folder, device, held, is_packed)
        assert bool(model._held[1]._packed) == is_packed
        assert (found - expected).abs().median() < (1e-5 if device == CPU else 0.03)


def test_replies_do_not_depend_on_their_neighbours(trained, monkeypatch):
    conversation = Conversation(tiny.tokenizer(), None, 4096, None, date.today())
    model = LocalModel(Model.open(trained("m3")), Placement(CPU, dict.fromkeys(range(3), CPU), False, 0, 10**6))
    prompts = [Prompt(tuple(run.tokens), 5 + number) for number, run in enumerate(RUNS)]
    prompts += [replace(prompts[1], max_tokens=12, temperature=1.0, top_p=0.9, seed=seed) for seed in (0, 1)]
    together = dict(generate(model, prompts, conversation, ()))
    monkeypatch.setattr("m3q.eval.backends.local.MOST_RUNNING", {"cpu": 2})
    assert dict(generate(model, prompts[::-1], conversation, ())) == together
    assert len({together[prompt].text for prompt in prompts[-2:]}) == 2


def test_sampled_replies_follow_the_seed_and_the_time_is_said_first(trained, tmp_path):
    data = tasks.gsm8k_folder(tmp_path / "data", 2)
    flags = "--tasks", "gsm8k", "--data", data, "--num-fewshot", 0, "--device", "cpu"
    flags += "--reference", "none", "--max-tokens", 8, "--temperature", 1, "-o", tmp_path / "out"
    (tmp_path / "data/gsm8k-train.jsonl").unlink()  # with no examples it is not needed

    def replies(*more):
        said = runs.command("eval", trained("m2"), *flags, *more).stderr
        assert said.index("will take about") < said.index("--limit") < said.index("Answering")
        return [row["replies"] for row in tasks.sample_log(tmp_path / "out", "gsm8k")]

    assert replies() == replies("--fresh") != replies("--seed", 1)


def test_published_m3_is_spread_over_two_cards_and_the_original_is_mostly_streamed():
    cards = {torch.device("cuda", number): 141 * 10**9 for number in range(2)}
    small = place(ModelIndex.of(*real.published()), cards | {torch.device("cuda", 2): 141 * 10**9})
    assert not small.streamed_bytes and len({*small.held.values()}) == 3 and small.cache_tokens > 100_000
    large = place(ModelIndex.of(real.config("MiniMax-M3"), real.specs("MiniMax-M3")), cards)
    assert 600e9 < large.streamed_bytes < 750e9 and large.cache_tokens > 50_000


def test_cpu_keeps_weights_packed_only_when_it_is_short_of_room(made):
    index = ModelIndex.open(Source.locate(str(made("m2", "mixed"))))
    roomy, tight = (place(index, {CPU: free}) for free in (10**9, 2 * 10**6))
    assert not roomy.is_packed and tight.is_packed and len(roomy.held) == len(tight.held) == 2


def test_auto_refuses_to_generate_from_the_disk(made, tmp_path, monkeypatch):
    monkeypatch.setattr("m3q.eval.backends.choice.free_memory", lambda main, every_gpu: {main: 0})
    monkeypatch.setattr("m3q.eval.backends.choice._MOST_STREAMED_FOR_A_TOKEN", 1000)
    given = made("m2", "mixed"), tmp_path / "out", "gsm8k", "--data", tasks.gsm8k_folder(tmp_path / "data", 1)
    assert "--reference-url" in runs.evaluate(*given, status=2)["error"]
    assert runs.evaluate(*given, "--backend", "torch", "--max-tokens", 2)["ok"]


def test_server_gets_only_the_gpu_that_was_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert gpu_setting("cuda:1") == {"CUDA_VISIBLE_DEVICES": "6"} and not gpu_setting("cuda")


def test_allocators_setting_reaches_torch_and_no_child(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    named_device("cpu")
    assert dict(os.environ) == before and "expandable_segments:True" in torch._C._accelerator_getAllocatorSettings()


@pytest.mark.parametrize("scales", [{}, {"k": 0.003, "v": 0.37}], ids=["unscaled", "scaled"])
def test_fp8_cache_equals_transformers_with_a_rounding_cache(editable, scales):
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, *rest, **named):
            pairs = (keys, scales.get("k", 1)), (values, scales.get("v", 1))
            rounded = ((part / by).clamp(-448, 448).to(torch.float8_e4m3fn).float() * by for part, by in pairs)
            return super().update(*rounded, *rest, **named)

    name = "model.layers.{0}.self_attn.{1}_proj.{1}_scale".format
    added = {name(layer, part): torch.tensor(scale) for layer in range(2) for part, scale in scales.items()}
    folder, tokens = editable("m2", lambda tensors: tensors.update(added)), torch.tensor([RUNS[2].tokens])
    with torch.inference_mode():
        theirs = tiny.load(editable("m2", name="plain"))
        exact, expected = (theirs(tokens, None, None, kind()).logits[0] for kind in (DynamicCache, Rounding))
        model = LocalModel(Model.open(folder).as_served(["cache"]), Placement(CPU, {0: CPU}, False, 0, 10**6))
        found = model.logits(model.final_hidden(RUNS[2:])[0])
    assert (found - expected).abs().mean() < 0.05 * (exact - expected).abs().mean()
    assert EvalModel.of(Source.locate(str(folder))).has_cache_scales == bool(scales)


def test_fp8_indexer_cache_acts_only_where_attention_is_sparse(trained):
    model, placement = Model.open(trained("m3")), Placement(CPU, {}, False, 0, 10**6)
    with torch.inference_mode():
        exact, rounded = (
            LocalModel(model.as_served(caches), placement).final_hidden(RUNS[:1])[0]
            for caches in ([], ["indexer_cache"])
        )
    reach = model.architecture.indexer.reach
    assert torch.equal(exact[:reach], rounded[:reach]) and not torch.equal(exact, rounded)


@pytest.mark.usefixtures("no_plots")
def test_budgeted_cache_is_scored_and_is_in_the_key(made, tmp_path):
    folder = shutil.copytree(made("m2", "mixed"), tmp_path / "fp8")
    manifest = json.loads((folder / "m3q-manifest.json").read_text()) | {"serving": {"gpus": "1x96GB", "cache": "fp8"}}
    (folder / "m3q-manifest.json").write_text(json.dumps(manifest))
    flags = "kl", "--limit", 1, "--seq-len", 16, "--reference", made("m2", "mixed")
    assert runs.evaluate(made("m2", "mixed"), tmp_path / "out", *flags)["results"]["kl"]["mean"] == 0
    (entry,) = runs.evaluate(folder, tmp_path / "out", *flags)["checkpoints"]
    assert (
        entry["serving"] == {"cache": "fp8"} and entry["results"]["kl"]["mean"] > 0 and not entry["without_fp8_cache"]
    )
    report = runs.evaluate(made("m2", "mixed"), tmp_path / "out", *flags, "--cache", "fp8", "--max-kl", 1)
    (asked,) = report["checkpoints"]
    assert any("no scales for its FP8 cache" in note for note in report["notes"])
    assert asked["results"]["kl"]["mean"] == entry["results"]["kl"]["mean"] and asked["with_fp8_cache"] == ["kl"]
    assert asked["results"]["kl"]["with_bf16_cache"]["mean"] == 0 and asked["serving"] == {"cache": "bf16"}
    (exact,) = runs.evaluate(folder, tmp_path / "out", *flags, "--cache", "bf16")["checkpoints"]
    assert exact["results"]["kl"]["mean"] == 0 and exact["without_fp8_cache"] == ["kl"]
    reference = EvalModel.of(Source.locate(str(folder)))
    models, evaluation = (reference, reference.as_candidate()), Evaluation(tasks=("needle",))
    assert [each.loaded.fp8_caches for each in models] == [(), ("cache",)]
    assert len({Answerer(each, evaluation, None, CPU, Backend.TORCH, "", None, "")._folder for each in models}) == 2

    def served(folder, *arguments):
        model, evaluation = EvalModel.of(Source.locate(str(folder))), Evaluation(tasks=("needle",), vllm_args=arguments)
        return Answerer(model, evaluation, None, CPU, Backend.VLLM, "", None, "")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("m3q.eval.backends.choice.version", lambda _: "0")
        answerers = served(made("m2", "mixed")), served(folder), served(folder, "--kv-cache-dtype=auto")
        assert [each.settings["cache"] for each in answerers] == ["bf16", "fp8", "auto"]
        assert len({each._folder for each in answerers}) == 3


def test_cause_of_a_servers_end_is_told_from_its_warnings():
    warnings = ["ModuleNotFoundError: No module named 'torchcodec'", "WARNING [a.py:1] errors like `OSError: many`."]
    worker = [
        "(Worker pid=2) ERROR 12-25 [b.py:2]     raise ValueError(",
        "(Worker pid=2) ERROR [b.py:2] ValueError: x",
    ]
    assert cause_in([*warnings, *worker, "RuntimeError: See root cause above."]) == "ValueError: x"
    assert cause_in([*warnings, "vllm: error: unrecognized arguments: --x"]) == "error: unrecognized arguments: --x"


@pytest.mark.gpu
def test_kl_and_needle_on_a_gpu_are_near_the_cpus(made, tmp_path, monkeypatch):
    # One changed routing choice would decide so small a mean, so both work in one precision.
    monkeypatch.setattr("m3q.eval.kl.compute_dtype", lambda _: torch.bfloat16)
    flags = "--limit", 2, "--seq-len", 700, "--context", 700, "--max-tokens", 4, "--backend", "torch"
    cpu, gpu = (
        runs.evaluate(made("m3", "mixed"), tmp_path / name, "kl,needle", *flags, "--device", name)["results"]
        for name in ("cpu", "cuda")
    )
    assert gpu["kl"]["candidate"] == pytest.approx(cpu["kl"]["candidate"], abs=2 * gpu["kl"]["noise_floor"]["mean"])
    assert gpu["kl"]["perplexity"] == pytest.approx(cpu["kl"]["perplexity"], rel=0.02) and gpu["needle"]["samples"] == 2
