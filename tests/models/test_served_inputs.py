"""A served model rounds its activations as its config says, and as compressed-tensors and transformers do it."""

import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from m3q.eval.backends.held import HeldLayer
from m3q.formats import nvfp4
from m3q.formats.fp8 import BlockFp8, Mxfp8
from m3q.formats.mxfp4 import Mxfp4
from m3q.models.model import Model
from m3q.models.ragged import RaggedModel, Run
from m3q.models.roles import DOWN, Kind, Role
from m3q.models.stream import StreamedModel
from tests import runs, tiny
from tests.convert.test_values import RTN, as_block_fp8

CPU = torch.device("cpu")


def library_rounding(inputs, preset, global_scale=None):
    args = preset_name_to_scheme(preset, ["Linear"]).input_activations if isinstance(preset, str) else preset
    batch = inputs.reshape(1, -1, inputs.shape[-1])
    scale, zero = compute_dynamic_scales_and_zp(value=batch, args=args, module=None, global_scale=global_scale)
    return fake_quantize(batch, scale, zero, args, global_scale=global_scale).view_as(inputs)


def mxfp8_rounding(inputs):
    """vLLM takes the smallest scale that clips nothing, where the library may clip by a little."""
    args = QuantizationArgs(num_bits=8, type="float", strategy="group", group_size=32)
    rows = inputs.reshape(-1, inputs.shape[-1])
    scale = (rows.unflatten(-1, (-1, 32)).abs().amax(-1) / 448).log2().ceil().exp2()
    return fake_quantize(rows, scale, None, args).view_as(inputs)


@pytest.mark.parametrize(
    ("storage", "scale", "expected"),
    [
        (nvfp4.Nvfp4(), 64.0, lambda x: library_rounding(x, "NVFP4", torch.tensor([64.0]))),
        (nvfp4.MODELOPT, 2**-10, lambda x: library_rounding(x, "NVFP4", torch.tensor([1024.0]))),  # which clips
        (
            nvfp4.Nvfp4(),
            None,
            lambda x: torch.stack([library_rounding(row, "NVFP4", 2688 / row.abs().max()[None]) for row in x]),
        ),
        (Mxfp4(), None, lambda x: library_rounding(x, "MXFP4")),
        (Mxfp8(), None, mxfp8_rounding),
        (BlockFp8(), None, lambda x: library_rounding(x, "FP8_BLOCK")),
    ],
)
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(storage, scale, expected):
    inputs = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 16)[:, None]
    scales = scale and torch.tensor([scale])
    torch.testing.assert_close(storage.round_inputs(inputs, scales), expected(inputs))
    assert not storage.round_inputs(torch.zeros(1, 256), scales).any()


@pytest.fixture(scope="module")
def w4a4(made, tmp_path_factory):
    root = tmp_path_factory.mktemp("w4a4")
    flags = *RTN, "--calib", runs.windows_file(root), "--samples", 4, "--dense-format", "mxfp8"
    return runs.convert(made("m3", None), root / "out", "nvfp4", *flags, "--dialect", "compressed-tensors").folder


def served_by_transformers(source, folder, twin):
    """transformers' M3 with the library's decoded weights, and the library's rounding before each product."""
    tiny.save(runs.edited(source, twin), runs.decoded_by_compressed_tensors(folder))
    model, tensors = tiny.load(twin), tiny.read(folder)

    def experts(layer, block):
        def scale(part):
            names = (f"language_model.model.layers.{layer}.block_sparse_moe.experts.{n}.{part}" for n in range(8))
            return min(tensors[f"{name}.input_global_scale"] for name in names)

        def forward(inputs, choices, weights):
            rounded, output = library_rounding(inputs, "NVFP4", scale("w1")), torch.zeros_like(inputs)
            for number in range(8):
                middle = library_rounding(
                    block._apply_gate(rounded @ block.gate_up_proj[number].T), "NVFP4", scale("w2")
                )
                output += (weights * (choices == number)).sum(1, keepdim=True) * (middle @ block.down_proj[number].T)
            return output

        return forward

    for index, layer in enumerate(model.model.language_model.layers):
        for name, module in layer.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, given: mxfp8_rounding(given[0]))
            elif name.endswith(".experts"):
                module.forward = experts(index, module)
    return model


def declared(folder, copy, change):
    return runs.edited(folder, copy, config=lambda config: change(config["quantization_config"]))


def drop_fp4_inputs(section):
    for group in section["config_groups"].values():
        if group["weights"]["num_bits"] == 4:
            group["input_activations"] = None


def test_kl_of_w4a4_matches_transformers_and_exceeds_that_of_w4a16(made, w4a4, tmp_path):
    def choose_every_expert(config):  # or else a few routing choices that flip by chance would decide the mean
        config["text_config"]["num_experts_per_tok"] = 8

    folders = {"source": made("m3", None), "w4a4": w4a4}
    source, w4a4 = (
        runs.edited(folder, tmp_path / name, config=choose_every_expert) for name, folder in folders.items()
    )
    windows = tiny.windows(8, 48, seed=9)
    text = tmp_path / "text.jsonl"
    text.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in windows.tolist()))

    def kl(folder, reference, name):
        report = runs.evaluate(folder, tmp_path / name, "kl", "--reference", reference, "--text", text, "--seq-len", 48)
        return report["results"]["kl"]["candidate"]

    with torch.no_grad():
        models = tiny.load(source), served_by_transformers(source, w4a4, tmp_path / "twin")
        wanted, found = (model(input_ids=windows).logits.log_softmax(-1) for model in models)
    measured = kl(w4a4, source, "a4")
    assert measured == pytest.approx((wanted.exp() * (wanted - found)).sum(-1).mean().item(), rel=0.03)
    assert measured > 1.05 * kl(declared(w4a4, tmp_path / "w4a16", drop_fp4_inputs), source, "a16")
    assert kl(w4a4, w4a4, "itself") == 0


def test_every_way_to_run_a_layer_rounds_alike_and_the_tuner_does_not(w4a4):
    model, windows = Model.open(w4a4), tiny.windows(1, 48, seed=9)

    def streamed(model):
        stream = StreamedModel(model, 48, CPU)
        return stream.layer(1)(stream.embed(windows))[0]

    ragged = RaggedModel(model.as_served(), CPU, torch.float32)
    expected = streamed(model.as_served())
    for make in (lambda: ragged.layer(1), lambda: HeldLayer(ragged.layer(1), is_packed=True)):
        found = make()(ragged.begin([Run(windows[0].tolist())]))[:, 0]
        assert (found - expected).norm(dim=-1).median() < 1e-3 * (streamed(model) - expected).norm(dim=-1).median()


def test_config_decides_the_rounding(made, w4a4, tmp_path):
    inputs = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))

    def rounded(folder):
        rounding = Model.open(folder).as_served().input_rounding(Role(Kind.EXPERT, DOWN, 1))
        return rounding(inputs) if rounding else inputs

    def as_flash(section):
        section.clear()
        section |= {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}

    flags = *RTN, "--calib", runs.windows_file(tmp_path), "--samples", 4, "--dense-format", "mxfp8"
    modelopt = runs.convert(made("m3", None), tmp_path / "modelopt", "nvfp4", *flags).folder
    side_file_only = runs.edited(modelopt, tmp_path / "side", config=lambda config: config.pop("quantization_config"))
    mxfp4 = runs.convert(made("m2", None), tmp_path / "mxfp4", "mxfp4", *RTN, "--activations", "fp4").folder
    for folder, expected in [
        (modelopt, rounded(w4a4)),
        (side_file_only, rounded(w4a4)),
        (declared(w4a4, tmp_path / "flash", as_flash), nvfp4.MODELOPT.round_inputs(inputs, None)),
        (mxfp4, library_rounding(inputs, "MXFP4")),
        (as_block_fp8(made("m2", None), tmp_path / "fp8"), library_rounding(inputs, "FP8_BLOCK")),
        (made("m3", None, "mxfp4", *RTN), inputs),
        (made("m3", None, "nvfp4", *RTN), inputs),
        (made("m3", "mixed"), inputs),
    ]:
        torch.testing.assert_close(rounded(folder), expected, msg=str(folder))
