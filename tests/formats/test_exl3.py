import hashlib
import json

import pytest
import torch

from m3q.formats.base import TensorSpec
from m3q.formats.exl3 import EXL3_FORMATS, Exl3
from tests import runs, tiny

MARKERS = {"mcg": 0xCBAC1FED - 2**32, "mul1": 0x83DCD12D - 2**32}


def noise(label, count):
    return torch.frombuffer(bytearray(hashlib.shake_128(label.encode()).digest(2 * count)), dtype=torch.int16)


def parts_of(codebook, bits, shape, label=""):
    rows, columns = shape
    trellis = noise(f"{codebook} {bits}{label}", int(rows * columns * bits) // 16).view(columns // 16, rows // 16, -1)
    scales = {"suh": (noise("suh", columns) / 2**20).half(), "svh": (noise("svh", rows) / 2**15).half()}
    marker = {codebook: torch.tensor(MARKERS[codebook], dtype=torch.int32)} if codebook in MARKERS else {}
    return {"trellis": trellis, **scales, **marker}


# What exllamav3 1.7.4's kernels gave for `parts_of` on an H100: the start of the SHA-256 of the rotated matrices at
# all widths, and three weights of the whole matrix at 3 bits.
@pytest.mark.parametrize(
    ("codebook", "rotated", "weights"),
    [
        ("3inst", "dc12ee473e897f38", [0.01438, -0.0067, 0.00476]),
        ("mcg", "0dd6cb9242ce5f46", [-0.01927, -0.01727, 0.00893]),
        ("mul1", "b507111f4a8c96e2", [-0.01155, -0.00968, 0.00197]),
    ],
)
def test_decoding_is_that_of_exllamav3(codebook, rotated, weights):
    format = Exl3(codebook)
    parts = {bits: parts_of(codebook, bits, (384, 256) if bits == 3 else (256, 128)) for bits in format.bit_widths}
    codes = (format.codes(each["trellis"]).half().numpy().tobytes() for each in parts.values())
    assert hashlib.sha256(b"".join(codes)).hexdigest().startswith(rotated)
    assert format.decode(parts[3])[[5, 130, 383], [250, 1, 128]].tolist() == pytest.approx(weights, abs=5e-5)


def test_width_and_codebook_are_told_from_the_tensors():
    for format in EXL3_FORMATS:
        for bits in format.bit_widths:
            specs = {key: TensorSpec.of(part) for key, part in parts_of(format.codebook, bits, (384, 128)).items()}
            assert [each for each in EXL3_FORMATS if each.claims(specs)] == [format]
            assert format.scheme_of((288, 128), specs).bits == bits
            assert format.scheme(bits).layout((288, 128)) == specs


@pytest.fixture
def pair(editable):
    """A model of random codes as exllamav3 lays it out, with a padded head; and the same model decoded."""
    packed, plain = {}, {}
    for number, (name, tensor) in enumerate(sorted(tiny.read(editable("m2", name="read")).items())):
        name = name.replace("moe.e_score", "moe.gate.e_score")
        if tensor.ndim < 2 or name.endswith(("gate.weight", "embed_tokens.weight")):
            packed[name] = plain[name] = tensor.half()
            continue
        codebook, bits = [("mul1", 2.5), ("mcg", 4), ("3inst", 3)][number % 3] if "experts" in name else ("mcg", 6)
        parts = parts_of(codebook, bits, [-(-size // 128) * 128 for size in tensor.shape], name)
        packed |= {name.replace("weight", suffix): part for suffix, part in parts.items()}
        plain[name] = Exl3(codebook).decode(parts)[: tensor.shape[0], : tensor.shape[1]]
    section = {"quant_method": "exl3", "bits": 3.2, "original_quantization_config": {"quant_method": "fp8"}}
    folders = editable("m2", name="exl3", quantization_config=section), editable("m2", name="decoded")
    for folder, tensors in zip(folders, (packed, plain), strict=True):
        tiny.save(folder, tensors)
    return folders


def test_inspect_and_eval_read_it_and_other_commands_refuse_it_by_name(pair, tmp_path):
    folder, decoded = pair
    found = json.loads(runs.command("inspect", folder, "--json").stdout)
    assert (found["formats_by_role"]["expert"], found["problem_count"]) == (["EXL3"], 0)
    assert list(found["layers"]["0"]["widths"]) == ["2.5", "3", "4"]
    report = runs.evaluate(folder, tmp_path / "report", "kl", "--reference", decoded, "--seq-len", 32, "--limit", 2)
    assert report["checkpoints"][0]["results"]["kl"]["mean"] < 1e-7

    refusals = [
        runs.verify(folder, status=1)["problems"][0],
        runs.convert(folder, tmp_path / "out", "bf16", status=2).stderr,
        runs.command("serve", folder, "--print", status=2).stderr,
        runs.evaluate(folder, tmp_path / "served", "needle", "--backend", "vllm", status=2)["error"],
    ]
    assert all("is in the EXL3 format" in " ".join(said.split()) for said in refusals)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("svh", None, "svh is missing, and these EXL3 weights need it. Download"),
        ("trellis", lambda part: part[..., :-1], "trellis is I16"),
        ("suh", lambda part: part * torch.inf, "holds NaN or infinite values. The source is damaged"),
        ("mcg", lambda part: part + 1, "does not hold that codebook's multiplier. The checkpoint is damaged"),
    ],
)
def test_damage_is_called_damage(pair, tmp_path, suffix, damage, message):
    tensors, name = tiny.read(pair[0]), f"model.layers.0.self_attn.q_proj.{suffix}"
    part = tensors.pop(name)
    tiny.save(pair[0], tensors | ({name: damage(part)} if damage else {}))
    flags = "--reference", pair[1], "--seq-len", 32, "--limit", 1
    assert message in runs.evaluate(pair[0], tmp_path / "report", "kl", *flags, status=2)["error"]
