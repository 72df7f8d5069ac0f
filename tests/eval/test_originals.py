"""Which model a checkpoint is scored against."""

import json
import shutil

import pytest
import torch

from m3q.checkpoint.source import Source
from m3q.configs.progress import QUIET
from m3q.errors import InputError
from m3q.eval.models import EvalModel, find_references
from m3q.models.model import Model
from tests import runs, tiny
from tests.convert.test_values import as_block_fp8

pytestmark = pytest.mark.usefixtures("no_plots")
KL = "kl", "--limit", 1, "--seq-len", 32


def rounded(source, output, *flags):
    return runs.quantize(source, output, "--effort", "rtn", *flags, calibrated=False).folder


def references(*folders, given=None):
    found = find_references([EvalModel.of(Source.locate(str(each))) for each in folders], given and str(given), QUIET)
    return [each and (each.source.folder, each.source.adapter) for each in found]


def edit_manifest(folder, change):
    change(manifest := json.loads((path := folder / "m3q-manifest.json").read_text()))
    path.write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def adapted(trained, tmp_path_factory):
    """A checkpoint with an adapter merged in, and the adapter."""
    (adapter := tmp_path_factory.mktemp("adapted") / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    chance, name = torch.Generator().manual_seed(0), "model.layers.0.self_attn.q_proj"
    rows, columns = tiny.read(trained("m2"))[f"{name}.weight"].shape
    shapes = {f"{name}.lora_A.weight": (2, columns), f"{name}.lora_B.weight": (rows, 2)}
    factors = {key: 0.1 * torch.randn(shape, generator=chance) for key, shape in shapes.items()}
    tiny.save_file(factors, adapter / "adapter_model.safetensors")
    return rounded(trained("m2"), adapter.with_name("tuned"), "--lora", adapter), adapter


def test_adopted_checkpoint_is_not_scored_against_its_own_weights(made, trained, tmp_path):
    bare = runs.edited(made("m2", "mixed"), tmp_path / "bare")
    for target in ("vllm-native", "bf16"):
        adopted = runs.convert(bare, tmp_path / target, target).folder
        assert "--reference" in runs.evaluate(adopted, tmp_path / "out", *KL, status=2)["error"]
    assert references(adopted, given=trained("m2")) == [(trained("m2"), None)]
    with pytest.raises(InputError, match="itself quantized"):
        references(rounded(adopted, tmp_path / "again"))
    assert "itself quantized" in runs.evaluate(adopted, tmp_path / "out", *KL, "--reference", bare)["notes"][0]


def test_chain_of_manifests_is_followed_past_a_decoded_copy(made, trained, tmp_path):
    decoded = shutil.copytree(made("m2", "mixed", "bf16"), tmp_path / "decoded")
    again = rounded(decoded, tmp_path / "again")
    assert references(again, decoded) == [(trained("m2"), None)] * 2
    (decoded / "m3q-manifest.json").unlink()
    edit_manifest(again, lambda manifest: manifest["source"].update(is_rounded=True))
    with pytest.raises(InputError, match="--reference"):
        references(again)


def test_rounded_attention_alone_makes_a_checkpoint_no_original(made, trained, tmp_path):
    def restore_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors |= {name: each for name, each in tiny.read(trained("m2")).items() if ".experts." in name}

    dense_only = runs.edited(made("m2", "mixed"), tmp_path / "dense", restore_experts)
    assert references(dense_only) == [None]
    decoded = runs.convert(dense_only, tmp_path / "decoded", "bf16").folder
    again = rounded(decoded, tmp_path / "again")
    for folder in (decoded, again):  # as the first release wrote them
        edit_manifest(folder, lambda manifest: manifest["source"].pop("is_rounded", None))
    edit_manifest(decoded, lambda manifest: manifest["conversion"].update(is_rounded=False))
    with pytest.raises(InputError, match="itself quantized"):
        references(again)


def test_manifest_that_names_its_own_checkpoint_is_refused(made, tmp_path):
    folder = shutil.copytree(made("m2", "mixed"), tmp_path / "copy")
    itself = {"name": str(folder), "fingerprint": Source.locate(str(folder)).fingerprint()}
    edit_manifest(folder, lambda manifest: manifest["source"].update(itself))
    with pytest.raises(InputError, match="--reference"):
        references(folder)


def test_gate_needs_something_that_could_fail_it(made, trained, tmp_path):
    source, quantized, gate = trained("m2"), made("m2", "mixed"), (*KL, "--max-kl", 1)
    copy = shutil.copytree(quantized, tmp_path / "copy")
    for model, *flags in (
        (source,),
        (source, source),
        (quantized, "--reference", quantized),
        (copy, "--reference", quantized),
    ):
        assert "against itself" in runs.evaluate(model, tmp_path / "out", *gate, *flags, status=2)["error"]


def test_copy_with_no_manifest_is_not_its_own_reference(trained, editable, adapted, tmp_path):
    source, (tuned, adapter) = trained("m2"), adapted
    copy = editable("m2", lambda tensors: tensors.update({k: -v for k, v in tensors.items() if ".w2." in k}))
    report = runs.evaluate(source, tmp_path / "out", *KL, "--max-kl", 1e-6, copy, status=1)
    baseline, scored = (entry["results"]["kl"]["mean"] for entry in report["checkpoints"])
    assert baseline == 0 < scored and [str(copy) in failure for failure in report["failures"]] == [True]
    assert [str(source) in note for note in report["notes"] if "its own reference" in note] == [True]
    assert references(tuned, source) == [(source, adapter), (source, None)]
    with pytest.raises(InputError, match="no manifest"):
        references(tuned, copy)


def test_unquantized_model_is_the_reference_of_its_fp8_copy_in_any_order(trained, tmp_path):
    source, fp8 = trained("m2"), as_block_fp8(trained("m2"), tmp_path / "fp8")
    assert references(fp8, source) == references(source, fp8) == [(source, None)] * 2


def test_reference_stops_on_the_adapters_tokens(trained, adapted, tmp_path):
    adapter = shutil.copytree(adapted[1], tmp_path / "adapter")
    (adapter / "generation_config.json").write_text('{"eos_token_id": [257, 198]}')
    assert EvalModel.of(Source.locate(str(trained("m2"))).with_adapter(adapter)).end_tokens == {257, 198}


def test_each_candidate_has_its_own_original_in_any_order(made, trained, adapted, tmp_path):
    (tuned, adapter), plain, source = adapted, made("m2", "mixed"), trained("m2")
    for given in (None, source):
        assert references(tuned, plain, given=given) == [(source, adapter), (source, None)]
        assert references(plain, tuned, given=given) == [(source, None), (source, adapter)]
    with pytest.raises(InputError, match="no manifest"):
        references(tuned, runs.edited(plain, tmp_path / "bare"))

    flags = "kl,needle", *KL[1:], "--context", 128, "--max-tokens", 2
    both = runs.evaluate(plain, tmp_path / "out", *flags, tuned)["checkpoints"]
    assert [entry["reference"]["adapter"] for entry in both] == [None, str(adapter)]
    assert (tmp_path / "out/m3q-samples/reference-2").is_dir()
    page = (tmp_path / "out/m3q-report.html").read_text()
    assert "with the adapter adapter" in page and str(tmp_path.parent) not in page
    assert both[1]["results"] == runs.evaluate(tuned, tmp_path / "out", *flags, "--fresh")["results"]


def test_adapter_goes_into_any_copy_of_its_base_and_not_into_a_merged_model(trained, editable, adapted):
    tuned, adapter = adapted
    model = Model.load(Source.locate(str(trained("m2"))).with_adapter(adapter))
    weights = {stored.tensors["weight"]: model.weight(role) for role, stored in model.inventory.weights.items()}
    copy, merged = editable("m2", note="edited"), editable("m2", lambda tensors: tensors.update(weights), name="merged")
    assert references(tuned, given=copy) == [(copy, adapter)]
    assert references(tuned, given=merged) == [(merged, None)]
