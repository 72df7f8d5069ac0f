import json

import pytest

from m3q.configs.plan import LayerWidths, Plan, by_role
from m3q.configs.plan_file import MAX_PINS, MAX_PLAN_BYTES, Extent, PlanFile
from m3q.errors import InputError
from tests import runs, tiny

EXTENT = Extent([1, 2, 3], 4, {"attention": [0, 1, 2, 3], "shared_expert": [1, 2, 3], "dense_mlp": []})
PIN = {"role": "down", "layers": "1-2", "experts": [0], "bits": 4}
CLEAN = json.dumps({"format": "m3q-plan", "version": 1, "bits": 3.2, "group_size": 64, "pins": [PIN]}, indent=2)


@pytest.fixture
def load(tmp_path):
    def load(content):
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "plan.json").write_bytes(text.encode() if isinstance(text, str) else text)
        return PlanFile.load(tmp_path / "plan.json", EXTENT)

    return load


SPELLINGS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16 with a comment": f"// Café\n{CLEAN}".encode("utf-16"),
    "latin-1 comment": f"/* Café */{CLEAN}".encode("latin-1"),
    "keys in comments": CLEAN.replace('"bits": 3.2', """/** bits: 2, } **/ bits /* it's */ : 3.2 // bits: "4\n"""),
    "capitals": CLEAN.upper(),
    "trailing commas": CLEAN.replace("4\n    }", "4,},"),
    "numbers as text": CLEAN.replace(": 1,", ': "1",').replace("3.2", '"3.2"'),
    "whole numbers with a point": CLEAN.replace(": 1,", ": 1.0,").replace("64", "64.0").replace(" 0\n", " 0.0\n"),
    "no heading": "{bits: 3.2, groupSize: 64, pin: [{role: 'Down', layer: [1, '2'], expert: 0, bits: 4}]}",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_to_type_a_plan_reads_the_same(load, name):
    plan = load(SPELLINGS[name])
    assert (plan.bits, plan.group_size, plan.pinned) == (3.2, 64, {(1, "down", 0): 4, (2, "down", 0): 4})


@pytest.mark.parametrize(
    ("pin", "layers", "parts", "experts"),
    [
        ({"layers": 2}, [2], ["gate_up", "down"], range(4)),
        ({"layers": "1, 3", "experts": "All"}, [1, 3], ["gate_up", "down"], range(4)),
        ({"experts": "1–2"}, [1, 2, 3], ["gate_up", "down"], [1, 2]),
        ({"role": "Gate+Up"}, [1, 2, 3], ["gate_up"], range(4)),
        ({"role": "down", "layers": ["2..3"], "experts": 0}, [2, 3], ["down"], [0]),
    ],
)
def test_pin_selects_by_layer_expert_and_role(load, pin, layers, parts, experts):
    plan = load({"pins": [pin | {"bits": 8}]})
    assert plan.pinned == {(layer, part, expert): 8 for layer in layers for part in parts for expert in experts}
    assert not plan.dense_pins


def test_dense_roles_are_pinned_by_layer(load):
    plan = load({"pins": [{"role": "attention", "layers": 0, "bits": 16}, {"role": "Shared Experts", "bits": 4}]})
    assert dict(by_role(plan.dense_pins)) == {("attention", 0): 16} | {
        ("shared_expert", layer): 4 for layer in (1, 2, 3)
    }
    assert not plan.pinned


def test_later_pins_override_earlier_ones_and_the_layers(load):
    pins = [{"layers": 1, "experts": "1-2", "bits": 4}, {"layers": 1, "experts": 2, "bits": 8}]
    pinned = load({"pins": pins, "layers": {"1": 2}}).pinned
    assert [pinned[1, "down", expert] for expert in range(4)] == [2, 4, 8, 2]


def test_serving_budget_reads_as_the_other_keys_do(load):
    typed = load(
        "{Serving: {GPUs: '2x96GB', context: '3k', concurrency: '2', cache: 'FP8', utilization: '0.9'}}"
    ).serving
    assert (typed.context, typed.concurrency, typed.caches, typed.utilization) == (3072, 2, ("fp8", "fp8"), 0.9)


def test_many_pins_that_each_cover_the_whole_model(tmp_path):
    pins = ",".join(f'{{bits: {2 + number % 3}, experts: "0-{255 - number % 2}"}}' for number in range(15_000))
    (tmp_path / "plan.json").write_text(f"// one comment\n{{pins: [{pins}]}}")
    pinned = PlanFile.load(tmp_path / "plan.json", Extent(range(62), 256, {})).pinned
    assert len(pinned) == 62 * 2 * 256
    assert {(expert == 255, bits) for (_, _, expert), bits in pinned.items()} == {(False, 4), (True, 3)}


def test_saved_plan_reads_back(tmp_path):
    Plan(32, 4, {3: LayerWidths((2, 3, 4, 8), (3, 3, 3, 2))}, {("attention", 2): 16}).save(tmp_path / "plan.json")
    plan = PlanFile.load(tmp_path / "plan.json", EXTENT)
    assert (plan.group_size, plan.dense_bits, by_role(plan.dense_pins)) == (32, 4, [(("attention", 2), 16)])
    assert [plan.pinned[3, part, n] for part in ("gate_up", "down") for n in range(4)] == [2, 3, 4, 8, 3, 3, 3, 2]


FAULTS = {
    "does not parse .line 2": "{bits: 3,\n# why\n}",
    "does not parse .it is empty": "",
    "must be an object": "[3]",
    "the key 'bits' twice": '{"bits": 3, "bits": 4}',
    "the key '1' twice": "{layers: {'1': 3, '1': 4}}",
    "the key 'role' twice": r'{pins: [{role: "down", /* } */ bits: 4, "\u0072ole" // :' + '\n: "down"}]}',
    "limit of 50,000 pins": {"pins": [{"bits": 4}] * (MAX_PINS + 1)},
    "serving does not work.*--cache is 'fp4'": {"serving": {"cache": "fp4"}},
    "the key 'Bits' twice": {"bits": 3, "Bits": 4},
    "Upgrade m3q": {"version": 3, "novelty": 1},
    "not an m3q-plan file": {"format": "m3q-manifest"},
    "unknown key 'model_type'": {"model_type": "minimax_m2"},
    "bits has '3,2'": {"bits": "3,2"},
    "number that is 5,002 characters long": "{bits: 0x" + "f" * 5000 + "}",
    "number that is 5,003 characters long": "{pins: [{layers: [-0x" + "f" * 5000 + "]}]}",
    "(does not parse|characters long)": "{version: " + "9" * 5000 + "}",
    "expert_format has 'fp9'. Use int": {"expert_format": "fp9"},
    "bits has nan": "{bits: NaN}",
    "pin 1 has the role 'gate'": {"pins": [{"role": "gate", "bits": 4}]},
    "pin 1 has the role 'dense_mlp'": {"pins": [{"role": "dense_mlp", "bits": 4}]},
    'with no "experts"': {"pins": [{"role": "attention", "experts": 1, "bits": 4}]},
    "pin 2, layers has '0'": {"pins": [PIN, {"layers": 0, "bits": 4}]},
    "experts has '3-1'": {"pins": [{"experts": "3-1", "bits": 4}]},
    "experts has '4', and this model has 0-3": {"pins": [{"experts": 4, "bits": 4}]},
    "pin 1, bits has 16": {"pins": [{"bits": 16}]},
    "pin 1, bits has None": {"pins": [{"layers": 1}]},
    "nested deeper": "{pins:" + "[" * 500,
    "larger than the limit": " " * (MAX_PLAN_BYTES + 1),
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("message", FAULTS)
def test_faulty_plan_is_refused_by_file_place_and_cause(load, message):
    with pytest.raises(InputError, match=f"plan.json.*{message}"):
        load(FAULTS[message])


def test_typed_pins_reach_the_tensors_and_the_rest_meet_the_budget(trained, tmp_path):
    plan, layer = tmp_path / "plan.json", "language_model.model.layers.2"
    typed = """{bits: 3.2, pins: [
        {layers: 2, experts: 5, role: "down", bits: 8},  // this one matters
        {role: "attention", layers: 2, bits: 16},
    ]}"""
    plan.write_text(typed, encoding="utf-16")
    forecast = json.loads(runs.command("plan", trained("m3"), "--plan", plan, "--json").stdout)
    run = runs.quantize(trained("m3"), tmp_path / "out", "--plan", plan, "--effort", "rtn", calibrated=False)
    tensors = tiny.read(run.folder)
    assert runs.bits_of(tensors, f"{layer}.block_sparse_moe.experts.5.w2") == 8
    assert f"{layer}.self_attn.q_proj.weight" in tensors
    assert 3.1 < forecast["expert_bits"] == run.manifest["expert_bits"] <= 3.2
