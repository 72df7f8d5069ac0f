"""Routed experts in each format and on each back end, against float64 arithmetic on the decoded matrices."""

import random

import pytest
import torch

from m3q.configs.plan import GROUP_SIZES
from m3q.errors import InputError
from m3q.formats.trellis.code import BIT_WIDTHS, CODEBOOKS, DEFAULT_CODEBOOK
from m3q.kernels.layers import MOST_SLOTS, SETTING, PackedExperts
from m3q.models.activation import Activation
from tests.kernels.matrices import (
    DEVICE,
    INTEGER_TOLERANCE,
    TRELLIS_TOLERANCE,
    assert_rows_close,
    on_gpu,
    random_integers,
    random_trellis,
)

CLAMPED = Activation(alpha=1.702, beta=1.0, limit=7.0)
# Each is a format, a back end, and whether that does without Hopper's instructions.
INTEGERS = ["int torch", "int mixed", "int mixed portable", "int humming"]
TRELLIS = ["trellis torch", "trellis trellis", "trellis trellis portable"]


def on(*kinds):
    marked = [pytest.param(kind, marks=() if "torch" in kind else on_gpu) for kind in kinds]
    return pytest.mark.parametrize("kind", marked, indirect=True)


@pytest.fixture
def kind(request, monkeypatch):
    torch.manual_seed(0)
    format, backend, *portable = request.param.split()
    if portable:
        monkeypatch.setattr(f"m3q.kernels.{backend}_backend.portable", True)
    if backend == "humming":
        pytest.importorskip("humming")
    return format, backend


class Case:
    """Eight experts here, with every bit width in both projections, among `total`."""

    def __init__(
        self,
        kind,
        dtype=torch.bfloat16,
        activation=CLAMPED,
        total=8,
        shape=(384, 256),
        group=128,
        codebook=DEFAULT_CODEBOOK,
    ):
        (format, backend), (self.hidden, width) = kind, shape
        self.dtype, self.activation, self.total = dtype, activation, total
        self.here = random.Random(0).sample(range(total), 8)
        if format == "int":
            gate_up, self.gate_up = random_integers((2 * width, self.hidden), [2, 3, 4, 8] * 2, group, gain=5)
            down, self.down = random_integers(shape, [3, 2, 8, 4, 2, 3, 4, 8], group)
        else:
            widths = (*BIT_WIDTHS, 3)
            gate_up, self.gate_up = random_trellis((2 * width, self.hidden), widths, codebook, gain=8)
            down, self.down = random_trellis(shape, widths[3:] + widths[:3], codebook, gain=2)
        self.tolerance = INTEGER_TOLERANCE if format == "int" else TRELLIS_TOLERANCE
        local_of = [self.here.index(number) if number in self.here else -1 for number in range(total)]
        self.layer = PackedExperts("experts", gate_up, down, local_of, activation, dtype, backends=[backend])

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
        assert_rows_close(self.layer(*routed), self.expected(*routed), self.tolerance)


@on(*INTEGERS, *TRELLIS)
def test_experts_match_at_every_batch_size_with_foreign_ids(kind):
    case = Case(kind, total=12)
    for tokens in (
        (1, 2, 3, 9, 14, 15, 20, 35, 48, 60, 100, 125, 145, 165, 180, 400) if DEVICE.type == "cuda" else (1, 20)
    ):
        inputs, ids, weights = case.routed(tokens, top_k=5)
        case.check(inputs, ids, weights)
        case.check(inputs, ids.long(), weights)


@on(*INTEGERS, *TRELLIS)
def test_one_expert_with_every_token_and_the_others_with_none(kind):
    case = Case(kind, total=300)
    for tokens in (2, 20, 1300, 3100) if DEVICE.type == "cuda" else (20,):
        inputs, ids, weights = case.routed(tokens, top_k=2)
        ids[:, 0], ids[:, 1] = case.here[5], -1
        case.check(inputs, ids, weights)
        assert not case.layer(inputs, ids.fill_(300), weights).any()


@on("int torch", "int mixed", "trellis trellis")
def test_long_batch_is_taken_in_parts(kind, monkeypatch):
    monkeypatch.setattr("m3q.kernels.layers.MOST_SLOTS", 100)
    case = Case(kind)
    case.check(*case.routed(133))


@on("int mixed", "trellis trellis")
def test_scratch_memory_is_within_the_documented_bound(kind):
    case = Case(kind, shape=(1536, 768))
    routed = case.routed(5 * MOST_SLOTS // 4, top_k=4)
    torch.cuda.reset_peak_memory_stats()
    outputs = case.layer(*routed)
    bound = 2 * (MOST_SLOTS + 80 * 8) * 1536 + 4 * MOST_SLOTS * 768 + 2**20
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= bound
    assert_rows_close(outputs, case.expected(*routed), case.tolerance)


@on(*TRELLIS)
@pytest.mark.parametrize("tokens", [6, 100])
def test_activations_far_outside_the_range_of_f16(kind, tokens):
    case = Case(kind, activation=Activation())
    inputs, ids, weights = case.routed(tokens)
    inputs[0] *= 1e7
    inputs[1] *= 1e-9
    inputs[2, 5] = 3e5
    inputs[3] = 0
    for rows in (slice(None), slice(0, 2), slice(2, 4)):
        case.check(inputs[rows], ids[rows], weights[rows])


@on("int torch", "int mixed")
@pytest.mark.parametrize("group", GROUP_SIZES)
def test_f16_with_silu_in_every_group_size(kind, group):
    case = Case(kind, torch.float16, Activation(), shape=(384, 128), group=group)
    for tokens in (1, 3, 40, 100):
        case.check(*case.routed(tokens))


@on(*TRELLIS)
def test_trellis_in_f16_with_silu(kind):
    case = Case(kind, torch.float16, Activation(), shape=(384, 128))
    for tokens in (1, 3, 40, 100):
        case.check(*case.routed(tokens))


@on("trellis trellis")
@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_rows_of_real_length_in_every_codebook(kind, codebook):
    case = Case(kind, shape=(6144, 1536), codebook=codebook)
    for tokens in (1, 2, 9, 40, 170):
        case.check(*case.routed(tokens))


@on("trellis trellis")
def test_one_token_with_rows_too_long_to_rotate_in_the_product(kind):
    case = Case(kind, shape=(7168, 128))
    case.check(*case.routed(1))


def test_inputs_reach_past_the_clamp_so_that_plain_silu_would_fail():
    case = Case(("int", "torch"))
    routed = case.routed(8)
    case.activation = Activation(alpha=1.702, beta=1.0)
    with pytest.raises(AssertionError):
        case.check(*routed)


@on_gpu
@on(*INTEGERS, *TRELLIS)
@pytest.mark.parametrize("tokens", [2, 4, 100])
def test_graph_replays_with_other_routing_and_a_nan_row(kind, tokens):
    case = Case(kind)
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
    assert outputs[-1].isnan().all()
    captured[1][-1], captured[2][-1] = 0, torch.nan  # as in a row that vLLM adds for padding
    graph.replay()
    assert_rows_close(outputs[:-1], expected[:-1], case.tolerance)


@on("int mixed", "trellis trellis")
@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_chain_of_layers_replays_exactly_as_it_runs_one_at_a_time(kind, tokens):
    """Each kernel may start before the last has finished, and the allocator reuses their buffers."""
    case, graph = Case(kind, total=12, shape=(1536, 768)), torch.cuda.CUDAGraph()
    routings = [case.routed(tokens) for _ in range(20)]

    def chain(between=lambda: None):
        hidden, found = routings[0][0], []
        for number, (fresh, ids, weights) in enumerate(routings):
            hidden = case.layer(hidden if number % 2 else fresh, ids, weights)
            found.append(hidden)
            between()
        return torch.stack(found)

    chain()
    with torch.cuda.graph(graph):
        outputs = chain()
    for _ in range(5):
        for routing in routings:
            for tensor, new in zip(routing, case.routed(tokens), strict=True):
                tensor.copy_(new)
        graph.replay()
        assert torch.equal(outputs, chain(torch.cuda.synchronize))


@on("int torch", "int mixed", "int humming", "trellis trellis")
def test_torch_compile_takes_the_layer_whole_at_any_batch_size(kind):
    case = Case(kind)
    compiler = "inductor" if torch.cuda.is_available() else "aot_eager"  # on a CPU, Inductor needs a C++ compiler
    compiled = torch.compile(lambda *routed: case.layer(*routed) * 2, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (5, 90):
        routed = case.routed(tokens)
        assert_rows_close(compiled(*routed), 2 * case.expected(*routed), case.tolerance)


@pytest.mark.parametrize(("setting", "words"), [("marlin", "Use auto, mixed"), ("mixed", "cannot run 512 × 96")])
def test_setting_that_cannot_be_followed_is_refused(monkeypatch, setting, words):
    monkeypatch.setenv(SETTING, setting)
    with pytest.raises(InputError, match=words):
        Case(("int", "mixed"), shape=(96, 256), group=32)
