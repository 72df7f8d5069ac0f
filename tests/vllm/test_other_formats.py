"""What other tools export gives its own weights' answers in stock vLLM, once it has passed through `vllm-native`."""

import pytest

from tests import runs, tiny
from tests.convert import exports
from tests.convert.exports import AWQ, GPTQ, MXFP4, by_auto_round, by_compressed_tensors
from tests.vllm import engine, reference
from tests.vllm.reference import PROMPT, assert_matches


def experts_in(preset):
    """vLLM's linears would round their inputs, and the experts' stand-ins do not."""
    return lambda source, folder: by_compressed_tensors(source, folder, preset, has_attention=False)


CASES = {
    "awq": lambda source, folder: by_auto_round(source, folder, "awq", **AWQ),
    "asymmetric gptq": lambda source, folder: by_auto_round(source, folder, "v1", **GPTQ, bits=3),
    "gptq by row": lambda source, folder: by_auto_round(source, folder, "v1", **GPTQ, group_size=-1),
    **{preset: experts_in(preset) for preset in ("W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    "quark": lambda source, folder: exports.as_quark(
        experts_in("MXFP4")(source, folder / "packed"), folder / "q", MXFP4
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return exports.small_source(tmp_path_factory.mktemp("small") / "source")


@pytest.mark.parametrize("case", CASES)
def test_export_is_served_with_its_values(source, tmp_path, case):
    folder, weights = CASES[case](source, tmp_path / "export")
    found = engine.stock_logprobs(runs.convert(folder, tmp_path / "native").folder, PROMPT)

    plain = {name: tensor for name, tensor in tiny.read(folder).items() if name in tiny.read(source)}
    decoded = plain | {f"{module}.weight": weight for module, weight in weights.items()}
    twin = runs.edited(source, tmp_path / "twin", lambda tensors: tensors.update(decoded))
    assert_matches(found, reference.logprobs(twin))
    assert (found - reference.logprobs(source)).abs().max() > 1e-4
