"""Every back end against float64 arithmetic on the codes that were packed."""

import random

import pytest
import torch

from m3q.configs.plan import BIT_WIDTHS, GROUP_SIZES
from m3q.errors import InputError
from m3q.formats import bitstream
from m3q.kernels.layers import SETTING, PackedExperts, PackedLinear
from m3q.kernels.packed import PackedMatrices
from m3q.models.activation import Activation

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLAMPED = Activation(alpha=1.702, beta=1.0, limit=7.0)
# The relative error of a few roundings in each type.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
on_gpu = pytest.mark.gpu


@pytest.fixture(params=["torch", *(pytest.param(name, marks=on_gpu) for name in ("mixed", "portable", "humming"))])
def backend(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "portable":
        monkeypatch.setattr("m3q.kernels.mixed_backend.portable", True)
        return "mixed"
    if request.param == "humming":
        pytest.importorskip("humming")
    return request.param


def random_matrices(shape, widths, group_size=128, gain=1.0):
    matrices, decoded = PackedMatrices(shape, widths, group_size, DEVICE), []
    for number, bits in enumerate(widths):
        codes = torch.randint(2**bits, shape, dtype=torch.uint8, device=DEVICE)
        scales = matrices.scales[number].uniform_(-1, 1).mul_(gain * 6 / 2**bits / shape[1] ** 0.5)
        matrices.words_of(number).copy_(bitstream.pack(codes, bits))
        decoded.append((codes.double() - 2 ** (bits - 1)) * scales.double().repeat_interleave(group_size, dim=1))
    return matrices, decoded


class Case:
    """Eight experts here, with every width in both projections, among `total`."""

    def __init__(self, backend, dtype=torch.bfloat16, activation=CLAMPED, total=8, hidden=384, width=256, group=128):
        self.dtype, self.activation, self.hidden, self.total = dtype, activation, hidden, total
        self.here = random.Random(0).sample(range(total), 8)
        gate_up, self.gate_up = random_matrices((2 * width, hidden), [2, 3, 4, 8] * 2, group, gain=5)
        down, self.down = random_matrices((hidden, width), [3, 2, 8, 4, 2, 3, 4, 8], group)
        local_of = [self.here.index(number) if number in self.here else -1 for number in range(total)]
        self.layer = PackedExperts("experts", gate_up, down, local_of, activation, dtype, backend)

    def routed(self, tokens, top_k=3):
        weights, ids = torch.rand(tokens, self.total, device=DEVICE).topk(top_k)
        return torch.randn(tokens, self.hidden, device=DEVICE).to(self.dtype), ids.int(), weights

    def expected(self, inputs, ids, weights):
        outputs, (alpha, beta, limit) = torch.zeros_like(inputs, dtype=torch.float64), self.activation.numbers
        for number, gate_up, down in zip(self.here, self.gate_up, self.down, strict=True):
            gate, up = (inputs.double() @ gate_up.T).chunk(2, dim=1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            share = (weights * (ids == number)).sum(1, keepdim=True)
            outputs += share * ((gate * torch.sigmoid(alpha * gate) * (up + beta)) @ down.T)
        return outputs

    def check(self, *routed):
        assert_rows_close(self.layer(*routed), self.expected(*routed))


def assert_rows_close(found, expected):
    assert ((found - expected).norm(dim=-1) <= TOLERANCE[found.dtype] * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_linear_matches_at_every_batch_size(backend, bits):
    matrix, (decoded,) = random_matrices((640, 768), [bits])
    layer = PackedLinear("linear", matrix, torch.bfloat16, backend)
    for tokens in (0, 1, 7) if backend == "humming" else (0, 1, 7, 8, 9, 30, 47, 64, 81, 333):
        inputs = torch.randn(2, tokens, 769, device=DEVICE).bfloat16()[:1, :, 1:]  # neither contiguous nor aligned
        assert_rows_close(layer(inputs), inputs.double() @ decoded.T)


@pytest.mark.parametrize("tokens", [1, 20, 400])
def test_experts_match_with_foreign_ids(backend, tokens):
    case = Case(backend, total=12)
    inputs, ids, weights = case.routed(tokens, top_k=5)
    case.check(inputs, ids, weights)
    case.check(inputs, ids.long(), weights)


def test_one_expert_with_every_token_and_the_others_with_none(backend):
    case = Case(backend, total=300)
    for tokens in (20, 1100):
        inputs, ids, weights = case.routed(tokens, top_k=2)
        ids[:, 0], ids[:, 1] = case.here[5], -1
        case.check(inputs, ids, weights)
        assert not case.layer(inputs, ids.fill_(300), weights).any()


@pytest.mark.parametrize("group", GROUP_SIZES)
@pytest.mark.parametrize("backend", ["torch", pytest.param("mixed", marks=on_gpu)])
def test_f16_with_silu_in_every_group_size(backend, group):
    case = Case(backend, torch.float16, Activation(), width=128, group=group)
    for tokens in (3, 100):
        case.check(*case.routed(tokens))


def test_inputs_reach_past_the_clamp_so_that_plain_silu_would_fail():
    case = Case("torch")
    routed = case.routed(8)
    case.activation = Activation(alpha=1.702, beta=1.0)
    with pytest.raises(AssertionError):
        case.check(*routed)


@on_gpu
@pytest.mark.parametrize("tokens", [4, 100])
def test_graph_replays_with_other_routing_and_a_nan_row(backend, tokens):
    case = Case(backend)
    captured, graph = case.routed(tokens), torch.cuda.CUDAGraph()
    case.layer(*captured)
    with torch.cuda.graph(graph):
        outputs = case.layer(*captured)
    fresh = case.routed(tokens)
    expected = case.expected(*fresh)
    for tensor, new in zip(captured, fresh, strict=True):
        tensor.copy_(new)
    captured[0][-1], captured[1][-1], captured[2][-1] = torch.nan, 0, torch.nan
    graph.replay()
    assert_rows_close(outputs[:-1], expected[:-1])


def test_torch_compile_takes_the_layer_whole_at_any_batch_size(backend):
    case = Case(backend)
    compiler = "inductor" if torch.cuda.is_available() else "aot_eager"  # on a CPU, Inductor needs a C++ compiler
    compiled = torch.compile(lambda *routed: case.layer(*routed) * 2, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (5, 90):
        routed = case.routed(tokens)
        assert_rows_close(compiled(*routed), 2 * case.expected(*routed))


@pytest.mark.parametrize(("setting", "words"), [("marlin", "Use auto, mixed"), ("mixed", "cannot run 32 × 96")])
def test_setting_that_cannot_be_followed_is_refused(monkeypatch, setting, words):
    monkeypatch.setenv(SETTING, setting)
    with pytest.raises(InputError, match=words):
        PackedLinear("linear", random_matrices((32, 96), [4], 32)[0], torch.bfloat16)
