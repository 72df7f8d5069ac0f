"""Trellis experts on each back end, against float64 arithmetic on the decoded matrices."""

import random
from importlib import import_module
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from m3q.formats.trellis.code import BIT_WIDTHS, CODEBOOKS, DEFAULT_CODEBOOK
from m3q.kernels.layers import PackedExperts
from m3q.kernels.packed import TrellisMatrices
from m3q.kernels.tiles import tiled_rings
from m3q.models.activation import Activation

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLAMPED = Activation(alpha=1.702, beta=1.0, limit=7.0)
# The relative error of a few roundings in each type. Rotated inputs are rounded to F16 three times.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 2.5e-3}
on_gpu = pytest.mark.gpu


@pytest.fixture(params=["torch", *(pytest.param(name, marks=on_gpu) for name in ("trellis", "portable"))])
def backend(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "portable":
        monkeypatch.setattr("m3q.kernels.trellis_backend.portable", True)
    return import_module(f"m3q.kernels.{request.param.replace('portable', 'trellis')}_backend")


def random_matrices(shape, widths, codebook, gain):
    matrices = TrellisMatrices(shape, widths, codebook, DEVICE)
    matrices.words.random_(-(2**31), 2**31)
    magnitudes = torch.rand(matrices.column_scales.shape, device=DEVICE) + 0.5
    matrices.column_scales.copy_(magnitudes * torch.randn_like(magnitudes).sign())
    for scales, code in zip(matrices.row_scales, matrices.codes, strict=True):
        scales.uniform_(-1, 1).mul_(gain / (74 if code.is_escape else 128) / (128 * shape[1]) ** 0.5)
    return matrices, [matrices.decode(number).double() for number in range(len(widths))]


class Case:
    """Seven experts here, with every bit width in both projections, among `total`."""

    def __init__(
        self, backend, dtype=torch.bfloat16, activation=CLAMPED, total=7, shape=(384, 256), codebook=DEFAULT_CODEBOOK
    ):
        (self.hidden, width), self.dtype, self.activation, self.total = shape, dtype, activation, total
        self.here = random.Random(0).sample(range(total), 7)
        gate_up, self.gate_up = random_matrices((2 * width, self.hidden), BIT_WIDTHS, codebook, gain=8)
        down, self.down = random_matrices(shape, BIT_WIDTHS[3:] + BIT_WIDTHS[:3], codebook, gain=2)
        local_of = [self.here.index(number) if number in self.here else -1 for number in range(total)]
        assert not backend.obstacle(gate_up)
        self.layer = backend.Experts(gate_up, down, torch.tensor(local_of, device=DEVICE).int(), activation, dtype)

    def routed(self, tokens, top_k=3):
        weights, ids = torch.rand(tokens, self.total, device=DEVICE).topk(top_k)
        return torch.randn(tokens, self.hidden, device=DEVICE).to(self.dtype), ids.int(), weights

    def expected(self, inputs, ids, weights):
        outputs = torch.zeros_like(inputs, dtype=torch.float64)
        for number, gate_up, down in zip(self.here, self.gate_up, self.down, strict=True):
            share = (weights * (ids == number)).sum(1, keepdim=True)
            outputs += share * (self.activation(inputs.double() @ gate_up.T) @ down.T)
        return outputs

    def check(self, *routed):
        assert_rows_close(self.layer(*routed), self.expected(*routed))


def assert_rows_close(found, expected):
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-300)
    assert errors.max() <= TOLERANCE[found.dtype]


def test_experts_match_at_every_batch_size_with_foreign_ids(backend):
    case = Case(backend, total=12)
    for tokens in (1, 9, 14, 15, 60, 100, 125, 145, 165, 180, 400) if DEVICE.type == "cuda" else (1, 20):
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


@pytest.mark.parametrize("tokens", [6, 100])
def test_activations_far_outside_the_range_of_f16(backend, tokens):
    case = Case(backend, activation=Activation())
    inputs, ids, weights = case.routed(tokens)
    inputs[0] *= 1e7
    inputs[1] *= 1e-9
    inputs[2, 5] = 3e5
    inputs[3] = 0
    case.check(inputs, ids, weights)


def test_f16_with_silu(backend):
    case = Case(backend, torch.float16, Activation(), shape=(384, 128))
    for tokens in (3, 100):
        case.check(*case.routed(tokens))


@on_gpu
@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_rows_of_real_length_in_every_codebook(codebook):
    case = Case(import_module("m3q.kernels.trellis_backend"), shape=(6144, 1536), codebook=codebook)
    for tokens in (1, 9, 170):
        case.check(*case.routed(tokens))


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
    captured[0][-1, 7] = torch.nan
    graph.replay()
    assert_rows_close(outputs[:-1], expected[:-1])
    assert outputs[-1].isnan().all()


@on_gpu
def test_torch_compile_takes_the_layer_whole_at_any_batch_size():
    def experts(gate_up, down, local_of, activation, dtype):
        return PackedExperts("trellis", gate_up, down, local_of.tolist(), activation, dtype, backends=["trellis"])

    case = Case(SimpleNamespace(Experts=experts, obstacle=lambda _: None))
    compiled = torch.compile(lambda *routed: case.layer(*routed) * 2, fullgraph=True, dynamic=True)
    for tokens in (5, 90):
        routed = case.routed(tokens)
        assert_rows_close(compiled(*routed), 2 * case.expected(*routed))


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("words", [12, 14])
def test_each_lane_loads_its_own_ring(words, is_gated):
    rings = torch.arange(16 * 8 * words).view(16, 8, words)
    tiled = tiled_rings(rings, is_gated)
    for unit, step, lane in product(range(2), range(2), range(32)):
        group = lane // 4
        ring = rings[group // 4 * 8 + 4 * unit + group % 4 if is_gated else 8 * unit + group, 4 * step + lane % 4]
        places = [128 * vector + 4 * lane + i for vector in range(3) for i in range(4)]
        places += [384 + 2 * lane + i for i in range(words - 12)]
        assert torch.equal(tiled[unit, step, places], ring)
