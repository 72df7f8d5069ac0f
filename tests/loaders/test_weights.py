"""The objects that vLLM calls, fed as vLLM feeds them. With a GPU they run there, on m3q's own kernel."""

import json
import random

import pytest
import torch

from m3q.configs.plan import BIT_WIDTHS
from m3q.configs.quantization import AUTO_ROUND
from m3q.errors import InputError
from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT, PLAIN
from m3q.loaders.served_model import ServedModel, claims
from m3q.loaders.weights import ExpertWeights, LinearWeights, Rank, dealt_experts
from m3q.models.dialects.auto_round import auto_round_config
from m3q.models.families.table import family_of
from m3q.models.roles import DOWN, Kind
from tests import tiny

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
LAYER = "language_model.model.layers.1"
EXPERTS, QKV = f"{LAYER}.block_sparse_moe.experts", f"{LAYER}.self_attn.qkv_proj"
SHARD_IDS = {"gate": "w1", "up": "w3", "down": "w2"}


class Checkpoint:
    """A tiny M3 whose experts are 384 wide: at two ranks, as M2's 1,536 at eight, that is a group and a half."""

    def __init__(self):
        torch.manual_seed(0)
        self.source_config = tiny.m3_config()
        self.source_config["text_config"] |= {"intermediate_size": 384, "shared_intermediate_size": 384}
        family = family_of(self.source_config)
        shapes = family.architecture(self.source_config).shapes()
        self.source, self.stored, self.decoded, schemes = {}, {}, {}, {}
        for role, shape in ((role, shape) for role, shape in shapes.items() if role.layer == 1 and len(shape) == 2):
            self.source[role] = weight = (torch.randn(shape) * 3 * shape[1] ** -0.5).bfloat16()
            bits = BIT_WIDTHS[(role.expert + (role.part == DOWN)) % 4] if role.kind is Kind.EXPERT else 8
            scheme = PLAIN if role.kind in (Kind.INDEXER, Kind.ROUTER) else INT.scheme(bits, 128)
            rounded = None if scheme == PLAIN else round_to_nearest(weight, scheme)
            self.stored[role] = INT.encode(rounded) if rounded else {"weight": weight}
            self.decoded[role], schemes[family.name_of(role)] = rounded.decode() if rounded else weight.float(), scheme
        self.section = auto_round_config(AUTO_ROUND, schemes, family.layers_prefix)
        self.model = ServedModel.of(self.source_config | {"quantization_config": self.section})

    def arrivals(self, prefix):
        found = [(r, *item) for r in self.model.modules[prefix].members for item in self.stored[r].items()]
        return random.Random(0).sample(found, len(found))

    def expected(self, inputs, ids, weights, decoded=None):
        total = torch.zeros(inputs.shape)
        members = self.model.modules[EXPERTS].members
        for number in range(8):
            gate, up, down = ((decoded or self.decoded)[role] for role in members if role.expert == number)
            middle = self.model.architecture.activation(inputs.cpu().float() @ torch.cat([gate, up]).T)
            total += (weights * (ids == number)).sum(1, keepdim=True).cpu() * (middle @ down.T)
        return total


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint()


def loaded_experts(model, arrivals, tensor_rank=Rank(), expert_rank=Rank()):  # noqa: B008
    layer = ExpertWeights(model, model.modules[EXPERTS], tensor_rank, expert_rank, DTYPE, DEVICE)
    for role, suffix, tensor in arrivals:
        layer.receive(role.expert, SHARD_IDS[role.part], suffix, tensor)
    layer.finish()
    return layer


def routed(tokens):
    weights, ids = torch.rand(tokens, 8, device=DEVICE).topk(2)
    return torch.randn(tokens, 128, device=DEVICE).to(DTYPE), ids.int(), weights


def assert_close(found, expected):
    assert (found.cpu().float() - expected).norm() < TOLERANCE * expected.norm()


@pytest.mark.parametrize(("tensor_ranks", "expert_ranks"), [(1, 1), (2, 1), (4, 1), (1, 3), (2, 2)])
def test_ranks_add_up_to_the_whole_layer(checkpoint, tensor_ranks, expert_ranks):
    ranks = [(Rank(t, tensor_ranks), Rank(e, expert_ranks)) for t in range(tensor_ranks) for e in range(expert_ranks)]
    layers = [loaded_experts(checkpoint.model, checkpoint.arrivals(EXPERTS), *pair) for pair in ranks]
    for batch in (routed(3), routed(90)):
        assert_close(sum(layer(*batch).float() for layer in layers), checkpoint.expected(*batch))


@pytest.mark.gpu
def test_loaded_layer_replays_in_a_graph_beside_a_nan_row(checkpoint):
    layer, captured = loaded_experts(checkpoint.model, checkpoint.arrivals(EXPERTS)), routed(4)
    layer(*captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = layer(*captured)
    for tensor, new in zip(captured, routed(4), strict=True):
        tensor.copy_(new)
    captured[0][3] = torch.nan
    graph.replay()
    assert torch.equal(outputs[:3], layer(*(tensor[:3] for tensor in captured)))
    assert_close(outputs[:3], checkpoint.expected(*(tensor[:3] for tensor in captured)))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_packed_qkv_run_beside_the_plain_indexer_on_every_rank(checkpoint, ranks):
    module, inputs = checkpoint.model.modules[QKV], routed(5)[0]
    roles = [role for kind in (Kind.ATTENTION, Kind.INDEXER) for role in module.members if role.kind is kind]
    heads = [checkpoint.decoded[role].split(32) for role in roles]
    for rank in range(ranks):
        own = [torch.cat(each[rank * len(each) // ranks :][: max(len(each) // ranks, 1)]) for each in heads]
        layer = LinearWeights(checkpoint.model, module, [len(m) for m in own], 128, Rank(rank, ranks), DTYPE, DEVICE)
        for role, suffix, tensor in checkpoint.arrivals(QKV):
            layer.receive("index_" * (role.kind is Kind.INDEXER) + role.part, suffix, tensor)
        layer.finish()
        assert_close(layer(inputs), inputs.cpu().float() @ torch.cat(own).T)


def test_linear_cut_inside_a_group_gives_the_same_sum_or_says_what_works(checkpoint):
    prefix, total = f"{LAYER}.block_sparse_moe.shared_experts.down_proj", 0
    module, inputs = checkpoint.model.modules[prefix], torch.randn(5, 384, device=DEVICE).to(DTYPE)
    for rank, own in enumerate(inputs.chunk(2, dim=1)):
        layer = LinearWeights(checkpoint.model, module, [128], 192, Rank(rank, 2), DTYPE, DEVICE)
        for _, suffix, tensor in checkpoint.arrivals(prefix):
            layer.receive(None, suffix, tensor)
        layer.finish()
        total += layer(own).float()
    assert_close(total, inputs.cpu().float() @ checkpoint.decoded[module.members[0]].T)
    with pytest.raises(InputError, match="--tensor-parallel-size"):
        LinearWeights(checkpoint.model, module, [128], 48, Rank(0, 8), DTYPE, DEVICE)


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("scales", lambda t: [], "w3.scales was never loaded"),
        ("qweight", lambda t: [t, t], "w3.qweight came twice"),
        ("qweight", lambda t: [t[1:]], "w3.qweight is I32"),
        ("scales", lambda t: [t * torch.nan], "w3.scales holds NaN"),
        ("qzeros", lambda t: [t * 0], "w3.qzeros holds zero points"),
    ],
)
def test_missing_doubled_or_damaged_tensor_is_named(checkpoint, suffix, damage, words):
    arrivals = [
        (role, name, each)
        for role, name, tensor in checkpoint.arrivals(EXPERTS)
        for each in (damage(tensor) if (role.expert, role.part, name) == (5, "up", suffix) else [tensor])
    ]
    with pytest.raises(InputError, match=f"{EXPERTS}.5.{words}"):
        loaded_experts(checkpoint.model, arrivals)


def test_fp8_is_rounded_on_load_whichever_of_weight_and_scale_comes_first(checkpoint):
    config = checkpoint.source_config | {"quantization_config": {"quant_method": "fp8"}}
    model, arrivals, decoded = ServedModel.of(config, {"bits": 3.25}), [], {}
    for role in model.modules[EXPERTS].members:
        codes = (checkpoint.source[role] * 64).to(torch.float8_e4m3fn)
        arrivals += [(role, "weight", codes), (role, "weight_scale_inv", torch.full(codes[::128, ::128].shape, 1 / 64))]
        decoded[role] = round_to_nearest(codes.float() / 64, model.matrices[role].scheme).decode()
    random.Random(0).shuffle(arrivals)
    widths = [matrix.scheme.bits for role, matrix in model.matrices.items() if role.expert is not None]
    assert sum(widths) == 3.25 * len(widths)
    batch = routed(9)
    assert_close(loaded_experts(model, arrivals)(*batch), checkpoint.expected(*batch, decoded))
    with pytest.raises(InputError, match="came without the FP8 weight or scale"):
        loaded_experts(model, [arrival for arrival in arrivals if arrival[1] == "weight"])


@pytest.mark.parametrize("settings", [None, {"bits": "3"}, {"bit": 3}, {"bits": 9}, {"plan": "/no/such"}, [3]], ids=str)
def test_bad_settings_for_rounding_on_load_are_refused(checkpoint, settings):
    with pytest.raises(InputError):
        ServedModel.of(checkpoint.source_config, settings)


@pytest.mark.parametrize("seed", range(5))
def test_ranks_hold_every_expert_once_and_about_the_same_bytes(seed):
    draw = random.Random(seed)
    sizes, count = sorted(3 * draw.choice([2, 3, 3, 3, 4, 8]) for _ in range(128)), draw.choice([2, 3, 8])
    hands = [dealt_experts(sizes, Rank(number, count), seed) for number in range(count)]
    assert sorted(expert for hand in hands for expert in hand) == list(range(128))
    loads = [sum(sizes[expert] for expert in hand) for hand in hands]
    assert max(loads) < 1.05 * min(loads)


def test_only_checkpoints_with_entries_for_experts_of_known_families_are_claimed(checkpoint):
    uniform = {"quant_method": AUTO_ROUND, "bits": 4, "group_size": 128, "extra_config": {"lm_head": {"bits": 16}}}
    assert claims(checkpoint.section, "minimax_m3_vl")
    assert not claims(checkpoint.section, "qwen3_moe") and not claims(uniform, "minimax_m2")


def test_published_layout_gets_the_convert_command(shared):
    from tests import real

    config, _ = real.published(shared)
    assert claims(config["quantization_config"], config["model_type"])
    with pytest.raises(InputError, match="m3q convert CKPT --target vllm-native"):
        ServedModel.of(json.loads(json.dumps(config)))
