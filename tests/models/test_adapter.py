"""--lora against PEFT's own merge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from m3q.checkpoint.source import Source
from m3q.configs.evaluation import Backend, Evaluation
from m3q.eval.backends.choice import Answerer
from m3q.eval.models import EvalModel
from m3q.models.model import Model
from m3q.models.tokenizer import load_tokenizer
from tests import runs, tiny

peft = pytest.importorskip("peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = {
    "m2": ("m2", {"target_modules": ["q_proj", "o_proj", "embed_tokens", "lm_head"], "target_parameters": EXPERTS}),
    "m3, with its tower": (
        "m3",
        {"target_modules": ["q_proj", "gate_up_proj", "down_proj"], "target_parameters": [*EXPERTS, "gate.weight"]},
    ),
    "granite's stacks": (
        "granite",
        {"target_modules": ["v_proj"], "target_parameters": EXPERTS, "use_rslora": True}
        | {
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"experts.down_proj": 3, "1.self_attn.v_proj": 5},
        },
    ),
    "DoRA and whole modules": (
        "m3",
        {"target_modules": r".*language_model.*(k_proj|gate_up_proj)", "use_dora": True}
        | {"modules_to_save": ["lm_head", "input_layernorm"]},
    ),
}


def trained_adapter(source, folder, **options):
    """Saves one with random factors, and returns the tensors of PEFT's merge under their official names."""
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.load(source), peft.LoraConfig(r=4, lora_alpha=8, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return tiny.official(model.merge_and_unload().state_dict(), model.config.model_type)


@pytest.fixture(scope="module")
def m3_adapter(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, trained_adapter(trained("m3"), folder, **CASES["m3, with its tower"][1])


def merged_by_m3q(source, adapter):
    model = Model.load(Source.locate(str(source)).with_adapter(adapter))
    tensors = {name: model.passthrough_tensor(name) for name in model.inventory.passthrough}
    for role, stored in model.inventory.weights.items():
        is_stack = len(stored.shape) == 3  # the tuner reads those an expert at a time
        parts = [model.weight(role._replace(expert=n)) for n in range(8)] if is_stack else None
        tensors[stored.tensors["weight"]] = torch.stack(parts) if is_stack else model.weight(role)
    return tensors


def assert_equal_to_the_last_bit_or_so(found, expected):
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)
    assert all(
        (found[name] != tensor).float().mean() < 0.001 for name, tensor in expected.items() if tensor.itemsize == 2
    )


@pytest.mark.parametrize("case", CASES)
def test_merge_equals_pefts(trained, tmp_path, case):
    family, options = CASES[case]
    expected, original = trained_adapter(trained(family), tmp_path, **options), tiny.read(trained(family))
    assert sum(not torch.equal(original[name], tensor) for name, tensor in expected.items()) >= 6
    assert_equal_to_the_last_bit_or_so(merged_by_m3q(trained(family), tmp_path), expected)


def test_stacks_from_before_peft_0_19_1_have_their_factors_the_other_way_round(trained, tmp_path):
    expected = trained_adapter(trained("granite"), tmp_path, target_modules=[], target_parameters=EXPERTS)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for name in [name for name in tensors if ".lora_A." in name]:
        first, second = tensors[name].view(8, 4, -1), tensors[other := name.replace("_A.", "_B.")].view(-1, 4, 8)
        tensors[name], tensors[other] = second.permute(2, 1, 0).reshape(32, -1), first.permute(2, 1, 0).reshape(-1, 32)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    edit_config(tmp_path, peft_version="0.19.0")
    assert_equal_to_the_last_bit_or_so(merged_by_m3q(trained("granite"), tmp_path), expected)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_later_command_takes_the_merged_model_for_the_original(trained, editable, m3_adapter, tmp_path):
    adapter, _ = m3_adapter
    twin = editable("m3", lambda tensors: tensors.update(merged_by_m3q(trained("m3"), adapter)))
    found = runs.quantize(trained("m3"), tmp_path / "found", "--samples", 4, "--lora", adapter).folder
    expected = runs.quantize(twin, tmp_path / "expected", "--samples", 4).folder
    torch.testing.assert_close(tiny.read(found), tiny.read(expected), rtol=0, atol=0)
    assert "source was" in runs.quantize(trained("m3"), found, "--samples", 4, status=2).stderr

    runs.verify(found, "--source", trained("m3"))
    fp4 = [runs.convert(f, tmp_path / f"{f.name}-4", "mxfp4", "--effort", "rtn").folder for f in (found, expected)]
    torch.testing.assert_close(*map(tiny.read, fp4), rtol=0, atol=0)
    direct = runs.convert(trained("m3"), tmp_path / "direct", "mxfp4", "--effort", "rtn", "--lora", adapter).folder
    torch.testing.assert_close(tiny.read(direct), tiny.read(fp4[1]), rtol=0, atol=0)
    kls = [
        runs.evaluate(folder, tmp_path / "report", "kl", "--limit", 1, "--seq-len", 48, *flags)["results"]["kl"]["mean"]
        for folder, *flags in ([expected], [found], [found, "--reference", trained("m3")], [found, "--reference", twin])
    ]
    assert kls == pytest.approx([kls[0]] * 4)
    runs.verify(found, "--source", twin)
    command = json.loads(runs.command("plan", found, "--bits", 2.5, "--json").stdout)["commands"]["quantize"]
    assert f"--lora {adapter}" in command


def test_output_gets_the_adapters_chat_template_and_says_when_the_adapter_is_gone(trained, m3_adapter, tmp_path):
    adapter = shutil.copytree(m3_adapter[0], tmp_path / "adapter")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": "Tuned. " + tiny.CHAT_TEMPLATE}))
    made = runs.quantize(trained("m3"), tmp_path / "out", "--effort", "rtn", "--lora", adapter, calibrated=False).folder
    native = runs.convert(made, tmp_path / "native").folder
    assert load_tokenizer(Source.locate(str(native))).chat_template.startswith("Tuned.")
    runs.verify(native, "--source", trained("m3"))
    shutil.rmtree(adapter)
    assert f"{adapter}, is gone" in runs.command("verify", native, "--source", trained("m3"), status=2).stderr


STRAY = "base_model.model.model.language_model.layers.7.self_attn.q_proj.lora_A.weight"
FACTOR = STRAY.replace(".7.", ".1.")


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        (lambda tensors: tensors.update({STRAY: torch.ones(4, 128)}), {}, f"{STRAY} in"),
        (lambda tensors: tensors.update({FACTOR: torch.ones(4, 64)}), {}, "layers.1.self_attn.q_proj.lora_"),
        (lambda tensors: tensors.pop(FACTOR), {}, "layers.1.self_attn.q_proj.lora_B"),
        (lambda tensors: tensors[FACTOR].fill_(torch.nan), {}, "adapter gives NaN"),
        (dict.clear, {}, "holds no tensor"),
        (len, {"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        (len, {"peft_type": "IA3"}, "peft_type 'IA3'"),
        (len, {"peft_version": None}, 'no "peft_version"'),
        (len, {"lora_alpha": None}, "lora_alpha"),
    ],
)
def test_adapter_that_cannot_be_merged_whole_is_refused(trained, m3_adapter, tmp_path, change, config, words):
    change(tensors := load_file(m3_adapter[0] / "adapter_model.safetensors"))
    (tmp_path / "adapter_config.json").write_bytes((m3_adapter[0] / "adapter_config.json").read_bytes())
    edit_config(tmp_path, **config)
    assert "pickled" in runs.quantize(trained("m3"), tmp_path / "out", "--lora", tmp_path, status=2).stderr
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert words in runs.quantize(trained("m3"), tmp_path / "out", "--lora", tmp_path, status=2).stderr


@pytest.mark.filterwarnings("ignore")
def test_adapter_on_a_tied_embedding_is_refused(trained, tmp_path):
    trained_adapter(trained("granite"), tmp_path, target_modules=["embed_tokens"])
    assert (
        "one matrix for both" in runs.quantize(trained("granite"), tmp_path / "o", "--lora", tmp_path, status=2).stderr
    )


def test_reference_with_an_adapter_never_goes_to_vllm_which_would_leave_it_out(trained, m3_adapter, monkeypatch):
    monkeypatch.setattr("m3q.eval.backends.choice.find_spec", lambda _: True)
    evaluation = Evaluation(tasks=("needle",), backend=Backend.VLLM)
    for adapter, backend in ((None, Backend.VLLM), (m3_adapter[0], Backend.TORCH)):
        subject = EvalModel.of(Source.locate(str(trained("m3"))).with_adapter(adapter))
        assert Answerer.choose(subject, evaluation, None, torch.device("cpu"), "reference_").backend is backend
