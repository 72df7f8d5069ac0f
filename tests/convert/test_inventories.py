"""The name maps and the checks, over the complete inventories of the real checkpoints."""

import json
import shutil
from pathlib import Path

import pytest

from m3q.checkpoint.header import StoredTensor
from m3q.checkpoint.reader import Checkpoint
from m3q.convert.naming import Naming, decoded_layout
from m3q.convert.native import native_layout
from m3q.convert.verify.findings import Findings
from m3q.convert.verify.structure import check_structure
from m3q.models.index import ModelIndex, split_name
from m3q.models.model import Model
from tests import real, runs, tiny


def model_of(config, specs):
    index = ModelIndex.of(config, specs)
    tensors = {name: StoredTensor(spec, Path("shard"), place) for place, (name, spec) in enumerate(specs.items())}
    return Model(Checkpoint(Path(), config, tensors), index.family, index.architecture, index.inventory.require_sound())


def checked(index):
    check_structure(index, findings := Findings())
    return findings


def modules(names):
    return {split_name(name)[0] for name in names}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("MiniMax-M2.7", "fp8"),
        ("MiniMax-M3", None),
        ("MiniMax-M3-MXFP8", "mxfp8"),
        ("MiniMax-M3.1-Flash", "mxfp8"),
    ],
)
def test_official_checkpoints_verify_and_keep_every_tensor_and_field(name, method):
    config, specs = real.config(name), real.specs(name)
    assert checked(ModelIndex.of(config, specs)).problems == []

    draft = native_layout(Naming(model_of(config, specs), drops_vision=False))
    assert draft.index.specs == specs
    found = checked(draft.index)
    assert not found.problems and ["0.35" in warning for warning in found.warnings] == [True] * ("Flash" in name)
    assert draft.config.get("quantization_config", {}).get("quant_method") == method
    assert config.get("text_config", {}).items() <= draft.config.get("text_config", {}).items()


def test_published_quant_maps_onto_the_official_inventory_with_nothing_left_over():
    config, specs = real.published()
    model, official = model_of(config, specs), real.specs("MiniMax-M3")
    assert len(model.inventory.duplicates) == 1 + 519
    assert decoded_layout(Naming(model, drops_vision=False)).index.specs == official

    draft = native_layout(Naming(model, drops_vision=False))
    assert modules(draft.index.specs) == modules(official)
    assert draft.index.total_bytes == sum(
        s.nbytes for name, s in specs.items() if name not in model.inventory.duplicates
    )
    assert checked(draft.index).problems == []
    assert draft.config["quantization_config"]["extra_config"].keys() <= modules(official)

    text_only = native_layout(Naming(model, drops_vision=True)).index
    assert modules(text_only.specs) == {
        m.removeprefix("language_model.") for m in modules(official) if m.startswith("language")
    }
    assert checked(text_only).problems == []


def test_official_config_is_restored_from_a_transformers_resave(tmp_path):
    from transformers import AutoConfig

    official = real.config("MiniMax-M3")
    del official["auto_map"]
    (tmp_path / "config.json").write_text(json.dumps(official))
    resaved = json.loads(AutoConfig.from_pretrained(tmp_path).to_json_string())
    assert "moe_layer_freq" not in resaved["text_config"]
    restored = Naming(model_of(resaved, real.specs("MiniMax-M3")), drops_vision=False).config()
    assert official["text_config"].items() <= restored["text_config"].items()
    del official["vision_config"]["model_type"]
    assert official["vision_config"].items() <= restored["vision_config"].items()


def test_nvidias_own_m2_config_verifies_against_its_layout():
    config, specs = real.config(real.NVIDIA_M2), real.specs(real.NVIDIA_M2)
    assert checked(ModelIndex.of(config, specs)) == Findings()


def test_commands_read_a_full_size_checkpoint_by_its_headers(tmp_path, request):
    config, specs = real.published()
    # pytest keeps old folders, and 190 GB of holes would surprise whatever copies them.
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    folder = real.write_hollow(tmp_path / "published", config, specs)
    tiny.tokenizer().save_pretrained(folder)
    problems = runs.verify(folder, "--headers-only", status=1)["problems"]
    assert len(problems) < 40 and all("m3q convert" in problem for problem in problems)
    report = json.loads(runs.command("inspect", folder, "--json").stdout)
    assert (report["tensors"], report["layout"]) == (68372, "transformers")
    assert 4.0e9 < report["bytes_by_role"]["second_copies"] < 4.2e9
