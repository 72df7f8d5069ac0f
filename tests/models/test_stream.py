import pytest
import torch

from m3q.models.model import Model
from m3q.models.stream import StreamedModel
from tests import tiny
from tests.families import FAMILIES

CPU = torch.device("cpu")


def streamed_logits(folder, windows):
    stream = StreamedModel(Model.open(folder), windows.shape[1], CPU)
    hidden = stream.embed(windows)
    for index in range(stream.model.architecture.layers):
        stream.layer(index)(hidden)
    return stream.head()(hidden)


# M3's indexer keeps every block at 32 tokens, and two of six at 96.
@pytest.mark.parametrize(("family", "length"), [*((family, 96) for family in FAMILIES), ("m3", 32)])
def test_streamed_pass_equals_transformers(trained, family, length):
    windows = tiny.windows(3, length, seed=1)
    expected = tiny.load(trained(family))(input_ids=windows).logits
    torch.testing.assert_close(streamed_logits(trained(family), windows), expected, atol=1e-4, rtol=1e-4)


def test_streamed_pass_follows_the_clamp_of_m3(editable):
    def enlarge(tensors):
        for name in tensors:
            if name.endswith(("w1.weight", "w3.weight")):
                tensors[name] = tensors[name] * 16

    folder, windows = editable("m3", enlarge), tiny.windows(2, 32, seed=1)
    expected = tiny.load(folder)(input_ids=windows).logits
    torch.testing.assert_close(streamed_logits(folder, windows), expected, atol=1e-3, rtol=1e-3)


def test_uneven_batches_give_the_same_result(trained, monkeypatch):
    windows = tiny.windows(5, 48, seed=1)
    whole = streamed_logits(trained("m3"), windows)
    monkeypatch.setattr("m3q.models.layer._BATCH_TOKENS", 96)
    torch.testing.assert_close(streamed_logits(trained("m3"), windows), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_router_works_in_f32_when_the_layer_is_bf16(trained, family):
    stream = StreamedModel(Model.open(trained(family)), 32, CPU, torch.bfloat16)
    last = stream.layer(stream.model.architecture.layers - 1)
    dispatch = last.run_without_experts(stream.embed(tiny.windows(4, 32, seed=1)))

    # transformers' last MoE block, in F32, hands its choices to its experts.
    block = [module for module in tiny.load(trained(family)).modules() if hasattr(module, "experts")][-1]
    chosen = []
    block.experts.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1]))
    block(dispatch.inputs.float()[None])
    assert dispatch.inputs.dtype == torch.bfloat16
    assert dispatch.weights.dtype == torch.float32
    assert torch.equal(dispatch.choices.sort().values, chosen[0].sort().values)


@pytest.mark.parametrize("family", ["m2", "m3"])
def test_tiny_models_have_learned_and_route_unevenly(trained, family):
    windows = tiny.windows(16, 32, seed=1)
    logits = streamed_logits(trained(family), windows)
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), windows[:, 1:].flatten())
    stream = StreamedModel(Model.open(trained(family)), 32, CPU)
    dispatch = stream.layer(1).run_without_experts(stream.layer(0)(stream.embed(windows)))
    counts = [len(assignment.tokens) for assignment in dispatch.assignments]
    assert loss < 3  # 5.7 untrained
    assert max(counts) > 2 * min(counts)
