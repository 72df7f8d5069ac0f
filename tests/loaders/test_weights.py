"""The objects that vLLM calls, fed as vLLM feeds them. With a GPU they run there, on m3q's own kernel."""

import json
import random
from dataclasses import replace

import pytest
import torch

from m3q.configs.quantization import AUTO_ROUND
from m3q.errors import InputError
from m3q.eval.backends.local import LocalModel, Placement
from m3q.formats.integer import round_to_nearest
from m3q.formats.table import INT, PLAIN, format_named
from m3q.loaders.served_model import ServedMatrix, ServedModel, claims
from m3q.loaders.weights import EmbeddingWeights, ExpertWeights, HeadWeights, LinearWeights, Rank, dealt_experts
from m3q.models.dialects.auto_round import auto_round_config
from m3q.models.families.table import family_of
from m3q.models.model import Model
from m3q.models.ragged import Run
from m3q.models.roles import DOWN, GATE, UP, Kind
from tests import tiny
from tests.formats import toy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
LAYER = "language_model.model.layers.1"
EXPERTS, QKV = f"{LAYER}.block_sparse_moe.experts", f"{LAYER}.self_attn.qkv_proj"
SHARD_IDS = {"gate": "w1", "up": "w3", "down": "w2"}


class Checkpoint:
    """A tiny M3 whose experts are 384 wide: at two ranks, as M2's 1,536 at eight, that is a group and a half."""

    def __init__(self, format, dense_format=None):
        torch.manual_seed(0)
        self.source_config = tiny.m3_config()
        self.source_config["text_config"] |= {"intermediate_size": 384, "shared_intermediate_size": 384}
        family = family_of(self.source_config)
        shapes = family.architecture(self.source_config).shapes()
        self.source, self.stored, self.decoded, schemes = {}, {}, {}, {}
        for role, shape in ((role, shape) for role, shape in shapes.items() if role.layer == 1 and len(shape) == 2):
            self.source[role] = (torch.randn(shape) * 3 * shape[1] ** -0.5).bfloat16()
        for role, weight in self.source.items():
            widths = format.bit_widths
            bits = widths[(role.expert + (role.part == DOWN)) % len(widths)] if role.kind is Kind.EXPERT else 8
            own = format if role.kind is Kind.EXPERT else dense_format or format
            scheme = PLAIN if role.kind in (Kind.INDEXER, Kind.ROUTER) else own.scheme(bits, 128)
            rounded = None if scheme == PLAIN else self._rounded(role, scheme)
            self.stored[role] = own.encode(rounded) if rounded else {"weight": weight}
            self.decoded[role], schemes[family.name_of(role)] = rounded.decode() if rounded else weight.float(), scheme
        self.section = auto_round_config(AUTO_ROUND, schemes, family.layers_prefix) | {"group_size": 128}
        self.model = ServedModel.of(self.source_config | {"quantization_config": self.section})

    def _rounded(self, role, scheme):
        if role.part == DOWN or not scheme.format.shared_suffixes:
            return scheme.format.round_to_nearest(self.source[role], scheme)
        stack = torch.cat([self.source[role._replace(part=part)] for part in (GATE, UP)])
        return scheme.format.round_to_nearest(stack, scheme).split(len(stack) // 2)[role.part == UP]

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
    return Checkpoint(INT)


@pytest.fixture
def toy_checkpoint(monkeypatch):
    toy.install(monkeypatch)
    return Checkpoint(toy.TOY)


@pytest.fixture(scope="module")
def trellis_checkpoint():
    """Not the default codebook, so that the loader must read the config's."""
    return Checkpoint(format_named("trellis").configured({"trellis_codebook": "octagon12"}), INT)


@pytest.fixture(params=["checkpoint", "toy_checkpoint", "trellis_checkpoint"], ids=["int", "toy", "trellis"])
def either(request):
    """For the packed kernels, and for the path of a format that has none."""
    return request.getfixturevalue(request.param)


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
def test_ranks_add_up_to_the_whole_layer(either, tensor_ranks, expert_ranks):
    ranks = [(Rank(t, tensor_ranks), Rank(e, expert_ranks)) for t in range(tensor_ranks) for e in range(expert_ranks)]
    layers = [loaded_experts(either.model, either.arrivals(EXPERTS), *pair) for pair in ranks]
    for batch in (routed(3), routed(90)):
        assert_close(sum(layer(*batch).float() for layer in layers), either.expected(*batch))


@pytest.mark.gpu
def test_loaded_layer_replays_in_a_graph_beside_a_nan_row(either):
    layer, captured = loaded_experts(either.model, either.arrivals(EXPERTS)), routed(4)
    layer(*captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = layer(*captured)
    for tensor, new in zip(captured, routed(4), strict=True):
        tensor.copy_(new)
    captured[0][3] = torch.nan
    graph.replay()
    assert torch.equal(outputs[:3], layer(*(tensor[:3] for tensor in captured)))
    assert_close(outputs[:3], either.expected(*(tensor[:3] for tensor in captured)))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_packed_qkv_run_beside_the_plain_indexer_on_every_rank(either, ranks):
    module, inputs = either.model.modules[QKV], routed(5)[0]
    roles = [role for kind in (Kind.ATTENTION, Kind.INDEXER) for role in module.members if role.kind is kind]
    heads = [either.decoded[role].split(32) for role in roles]
    for rank in range(ranks):
        own = [torch.cat(each[rank * len(each) // ranks :][: max(len(each) // ranks, 1)]) for each in heads]
        layer = LinearWeights(either.model, module, [len(m) for m in own], 128, Rank(rank, ranks), DTYPE, DEVICE)
        for role, suffix, tensor in either.arrivals(QKV):
            layer.receive("index_" * (role.kind is Kind.INDEXER) + role.part, suffix, tensor)
        layer.finish()
        assert_close(layer(inputs), inputs.cpu().float() @ torch.cat(own).T)


def test_linear_cut_inside_a_group_gives_the_same_sum_or_says_what_works(either):
    prefix, total = f"{LAYER}.block_sparse_moe.shared_experts.down_proj", 0
    module, inputs = either.model.modules[prefix], torch.randn(5, 384, device=DEVICE).to(DTYPE)
    for rank, own in enumerate(inputs.chunk(2, dim=1)):
        layer = LinearWeights(either.model, module, [128], 192, Rank(rank, 2), DTYPE, DEVICE)
        for _, suffix, tensor in either.arrivals(prefix):
            layer.receive(None, suffix, tensor)
        layer.finish()
        total += layer(own).float()
    assert_close(total, inputs.cpu().float() @ either.decoded[module.members[0]].T)
    with pytest.raises(InputError, match="--tensor-parallel-size"):
        LinearWeights(either.model, module, [128], 48, Rank(0, 8), DTYPE, DEVICE)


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


@pytest.mark.parametrize("is_rounded_on_load", [False, True])
@pytest.mark.parametrize("tokens", [range(70), range(0, 40), range(40, 70), range(70, 70)], ids=str)
def test_rank_holds_its_rows_of_the_head_and_of_the_embedding(checkpoint, monkeypatch, tokens, is_rounded_on_load):
    monkeypatch.setattr("m3q.loaders.weights._ROUNDED_ROWS", 32)
    source, matrix = torch.randn(70, 128).bfloat16(), ServedMatrix("table", (70, 128), INT.scheme(8, 64))
    rounded = round_to_nearest(source, matrix.scheme)
    model = replace(checkpoint.model, source_formats=(PLAIN.format,) * is_rounded_on_load)
    head, embedding = (kind(model, matrix, tokens, DTYPE, DEVICE) for kind in (HeadWeights, EmbeddingWeights))
    for weights in (head, embedding):
        if tokens:
            with pytest.raises(InputError, match=r"table\.\w+ was never loaded"):
                weights.finish()
        for suffix, part in ({"weight": source} if is_rounded_on_load else INT.encode(rounded)).items():
            weights.receive(suffix, part)
        weights.finish()

    inputs, own = torch.randn(3, 128, device=DEVICE).to(DTYPE), rounded.decode()[tokens.start : tokens.stop]
    logits = head(inputs, padded_width=80)
    assert logits.shape == (3, 80) and embedding(torch.zeros(2, dtype=torch.long, device=DEVICE)).shape == (2, 128)
    assert logits.is_contiguous() and not logits[:, len(tokens) :].any()
    assert ("torch" in type(head._layer._kernel).__module__) == (DEVICE.type == "cpu")
    if tokens:
        assert_close(logits[:, : len(tokens)], inputs.cpu().float() @ own.T)
        assert_close(embedding(torch.arange(len(tokens), device=DEVICE).flip(0)), own.flip(0))


def test_trellis_runs_on_its_kernel_where_there_is_a_gpu(trellis_checkpoint):
    kernel = loaded_experts(trellis_checkpoint.model, trellis_checkpoint.arrivals(EXPERTS))._layer._kernel
    assert type(kernel).__module__ == f"m3q.kernels.{'trellis' if DEVICE.type == 'cuda' else 'torch'}_backend"


def test_trellis_whose_gate_and_up_differ_in_column_scales_is_refused(trellis_checkpoint):
    arrivals = [
        (
            role,
            name,
            tensor.float().flip(0).to(tensor.dtype)
            if (role.expert, role.part, name) == (5, UP, "column_scales")
            else tensor,
        )
        for role, name, tensor in trellis_checkpoint.arrivals(EXPERTS)
    ]
    with pytest.raises(InputError, match=rf"{EXPERTS}.5.w[13].column_scales differs"):
        loaded_experts(trellis_checkpoint.model, arrivals)


def test_trellis_with_no_codebook_in_the_config_is_refused(trellis_checkpoint):
    section = {key: value for key, value in trellis_checkpoint.section.items() if key != "trellis_codebook"}
    with pytest.raises(InputError, match="has no trellis_codebook"):
        loaded_experts(ServedModel.of(trellis_checkpoint.source_config | {"quantization_config": section}), [])


def test_format_with_no_kernel_keeps_copies_of_only_its_shards(toy_checkpoint):
    model, batch, arrivals = toy_checkpoint.model, routed(9), toy_checkpoint.arrivals(EXPERTS)
    layer = loaded_experts(model, arrivals, Rank(0, 3))
    before, kernel = layer(*batch), layer._layer._kernel
    kept = [
        part for each in (kernel._gate_up, kernel._down) for parts in each._parts.values() for part in parts.values()
    ]
    assert sum(part.untyped_storage().nbytes() for part in kept) < 0.35 * sum(part.nbytes for *_, part in arrivals)
    for *_, part in arrivals:
        part.zero_()  # as a loader that reuses its buffer
    assert before.any() and torch.equal(layer(*batch), before)


@pytest.mark.parametrize(
    ("factor", "words"), [(torch.nan, "holds NaN"), (-1, "must be positive"), (0, "holds only zeros")]
)
def test_formats_own_checks_stop_the_load(toy_checkpoint, factor, words):
    toy_checkpoint.stored[toy_checkpoint.model.modules[EXPERTS].members[0]]["toy_scales"] *= factor
    with pytest.raises(InputError, match=f"{EXPERTS}.0.w1.toy_scales {words}"):
        loaded_experts(toy_checkpoint.model, toy_checkpoint.arrivals(EXPERTS))


def test_rank_with_only_dead_channels_is_not_refused(toy_checkpoint):
    model, gate, batch = toy_checkpoint.model, toy_checkpoint.model.modules[EXPERTS].members[0], routed(40)
    toy_checkpoint.stored[gate]["toy_scales"][:128] = toy_checkpoint.decoded[gate][:128] = 0
    layers = [loaded_experts(model, toy_checkpoint.arrivals(EXPERTS), Rank(number, 3)) for number in range(3)]
    assert_close(sum(layer(*batch).float() for layer in layers), toy_checkpoint.expected(*batch))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"bits": 4}, "differ in format"),
        ({"bits": 3, "format": "rows"}, "has 3 bits, and row-scaled has 4, 8"),
        ({"bits": 4, "format": "nvfp4"}, "as NVFP4"),
        ({"bits": 4, "format": "later"}, "upgrade m3q"),
        ({"bits": 4, "group_size": 16}, "multiple of 32"),
        ({"bits": 4, "group_size": 256}, "needs multiples of 32 × 256"),
    ],
    ids=str,
)
def test_entry_that_the_plugin_cannot_serve_is_refused(toy_checkpoint, entry, words):
    toy_checkpoint.section["extra_config"][f"{EXPERTS}.5.w2"] = {"group_size": 128} | entry
    with pytest.raises(InputError, match=words):
        loaded_experts(
            ServedModel.of(toy_checkpoint.source_config | {"quantization_config": toy_checkpoint.section}), []
        )


def test_eval_holds_a_format_with_no_kernel_quantized(made, tmp_path, monkeypatch):
    toy.install(monkeypatch)
    monkeypatch.setenv("M3Q_KERNEL", "mixed")  # it is for integers, and leaves other formats alone
    folder, twin = toy.checkpoint(made("m2", None), made("m2", "mixed"), tmp_path)
    cpu, window = torch.device("cpu"), tiny.windows(1, 40, seed=1)
    model = LocalModel(Model.open(folder), Placement(cpu, {0: cpu, 1: cpu}, True, 0, 10**6))
    with torch.inference_mode():
        (hidden,) = model.final_hidden([Run(window[0].tolist())])
        torch.testing.assert_close(model.logits(hidden), tiny.load(twin)(input_ids=window).logits[0], rtol=0, atol=1e-4)
    assert model._held[1]._packed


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
    assert not claims(checkpoint.section, "mixtral") and not claims(uniform, "minimax_m2")


def test_published_layout_gets_the_convert_command():
    from tests import real

    config, _ = real.published()
    assert claims(config["quantization_config"], config["model_type"])
    with pytest.raises(InputError, match="m3q convert CKPT --target vllm-native"):
        ServedModel.of(json.loads(json.dumps(config)))
