"""Real vLLM hands an output's calibrated scales to its attention. Each kind of config is met once."""

import re

import pytest
import torch

from tests import runs, tiny
from tests.vllm import engine
from tests.vllm.engine import every_release

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM needs AVX-512 for an FP8 cache")
FP8 = "--cache", "fp8"


def layer_of(name):
    return int(re.search(r"layers\.(\d+)", name)[1])


def scales_in_use(model):
    attentions = ((name, module) for name, module in model.named_modules() if hasattr(module, "_k_scale_float"))
    return {layer_of(name): (each._k_scale_float, each._v_scale_float) for name, each in attentions}


@pytest.mark.parametrize(
    ("family", "widths", "conversion"),
    [
        every_release("m3", (), ()),
        ("glm4", ("--mix", "layer", "--bits", 4), ("vllm-native", *FP8)),
        every_release("m2", None, ("nvfp4",)),
        ("m3", None, ("nvfp4", "--dense-format", "mxfp8", *FP8)),
        every_release("granite", None, ("mxfp4", *FP8)),
    ],
    ids=["plugin", "packed integers", "modelopt", "mixed modelopt", "compressed-tensors"],
)
def test_scales_are_loaded(trained, tmp_path, family, widths, conversion):
    folder, flags = trained(family), ("--effort", "rtn", "--samples", 2, "--calib", runs.windows_file(tmp_path))
    if widths is not None:
        folder = runs.quantize(folder, tmp_path / "packed", *flags, *widths, calibrated=False).folder
    if conversion:
        folder = runs.convert(folder, tmp_path / "converted", *conversion, *flags).folder
    stored = {(layer_of(n), n[-7]): t.item() for n, t in tiny.read(folder).items() if re.search(r"\.[kv]_scale$", n)}

    (found,) = engine.with_vllm(
        lambda llm: llm.apply_model(scales_in_use), folder, plugin=not conversion, kv_cache_dtype="fp8"
    )
    assert stored and 1 not in stored.values()
    assert found == {layer: (stored.get((layer, "k"), 1), stored.get((layer, "v"), 1)) for layer in found}


@pytest.mark.parametrize(("target", "cache"), [every_release("vllm-native", "fp8_e5m2"), ("nvfp4", "auto")])
def test_another_cache_type_loads_and_leaves_the_scales_unused(trained, tmp_path, target, cache):
    folder, flags = trained("m2"), ("--effort", "rtn", "--samples", 2, "--calib", runs.windows_file(tmp_path))
    if plugin := target == "vllm-native":
        folder = runs.quantize(folder, tmp_path / "packed", *flags, calibrated=False).folder
    folder = runs.convert(folder, tmp_path / "converted", target, *flags).folder
    assert any(name.endswith(".k_scale") for name in tiny.read(folder))

    (found,) = engine.with_vllm(lambda llm: llm.apply_model(scales_in_use), folder, plugin=plugin, kv_cache_dtype=cache)
    assert set(found.values()) == {(1, 1)}
