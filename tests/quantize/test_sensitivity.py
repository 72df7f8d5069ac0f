import pytest
import torch

from m3q.configs.plan import BIT_WIDTHS
from m3q.formats.table import INT
from m3q.models.model import Model
from m3q.models.stream import StreamedModel
from m3q.quantize.sensitivity import head_gradient, step_back
from tests import tiny

CPU = torch.device("cpu")


def layer_inputs(stream, windows):
    inputs = [stream.embed(windows)]
    for index in range(stream.model.architecture.layers):
        inputs.append(stream.layer(index)(inputs[-1].clone()))
    return inputs


@pytest.mark.parametrize("family", ["m2", "m3", "granite", "qwen3", "glm4"])
def test_streamed_gradient_equals_autograd_through_transformers(trained, family, monkeypatch):
    monkeypatch.setattr("m3q.models.layer._EXPERT_TOKENS", 40)
    monkeypatch.setattr("m3q.models.layer._BATCH_TOKENS", 96)
    windows = tiny.windows(3, 48, seed=2)
    stream = StreamedModel(Model.open(trained(family)), 48, CPU)
    *inputs, last = layer_inputs(stream, windows)
    probe = torch.randn(last.shape, generator=torch.Generator().manual_seed(0))

    model, seen = tiny.load(trained(family)), []
    layers = model.get_decoder().layers
    layers[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    layers[-1].register_forward_hook(lambda _, given, output: seen.append(output))
    model(input_ids=windows, use_cache=False)
    (expected,) = torch.autograd.grad(seen[1], seen[0], probe)

    for index in reversed(range(len(inputs))):
        step_back(stream.layer(index), inputs[index], probe, INT.scheme(group_size=32))
    assert (probe - expected).norm() < 1e-4 * expected.norm()


def kl(reference_logits, logits):
    reference = reference_logits.log_softmax(-1)
    return (reference.exp() * (reference - logits.log_softmax(-1))).sum(-1)


def test_head_gradient_predicts_the_kl_of_a_small_change(trained):
    stream = StreamedModel(Model.open(trained("m2")), 64, CPU)
    hidden, head = stream.embed(tiny.windows(128, 64, seed=2)), stream.head()
    for index in range(stream.model.architecture.layers):
        stream.layer(index)(hidden)
    change = 0.02 * hidden.std() * torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    predicted = (head_gradient(head, hidden, seed=0) * change).sum(-1).square().mean() / 2
    assert predicted.item() == pytest.approx(kl(head(hidden), head(hidden + change)).mean().item(), rel=0.15)


def test_costs_fall_with_width_and_are_of_the_size_of_the_real_kl(trained, editable):
    def round_last_down_to_4_bits(tensors):
        from m3q.formats.integer import round_to_nearest

        for name in tensors:
            if ".layers.1." in name and name.endswith("w2.weight"):
                tensors[name] = round_to_nearest(tensors[name], INT.scheme(4, 32)).decode()

    windows = tiny.windows(64, 32, seed=2)
    stream = StreamedModel(Model.open(trained("m2")), 32, CPU)
    _, hidden, last = layer_inputs(stream, windows)
    costs = step_back(stream.layer(1), hidden, head_gradient(stream.head(), last, seed=0), INT.scheme(group_size=32))

    assert sum(costs.tokens) == 2 * windows.numel()
    totals = torch.tensor([costs.gate_up, costs.down]).sum(1)
    assert (totals[:, :-1] > 3 * totals[:, 1:]).all()
    rounded = tiny.load(editable("m2", round_last_down_to_4_bits))(input_ids=windows).logits
    assert 0.5 < totals[1, BIT_WIDTHS.index(4)] / kl(stream.head()(last), rounded).mean() < 2


def test_scheme_with_no_groups_costs_as_with_one_group_a_row(trained):
    stream = StreamedModel(Model.open(trained("m2")), 32, CPU)
    _, hidden, last = layer_inputs(stream, tiny.windows(4, 32, seed=2))
    gradient = head_gradient(stream.head(), last, seed=0)
    schemes = (INT.scheme(group_size=size) for size in (0, hidden.shape[-1]))
    found, expected = (step_back(stream.layer(1), hidden, gradient.clone(), scheme) for scheme in schemes)
    assert found == expected
