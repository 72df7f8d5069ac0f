"""Integer linears on each back end, against float64 arithmetic on the codes that were packed."""

import pytest
import torch

from m3q.configs.plan import GROUP_SIZES, INTEGER_BIT_WIDTHS
from m3q.kernels.layers import PackedLinear
from m3q.kernels.tiles import tiled_scales, tiled_words
from tests.kernels.matrices import DEVICE, assert_rows_close, on_gpu, random_integers

TOKENS = (1, 7, 8, 9, 16, 17, 32, 33, 64, 81, 128, 170, 320, 333) if DEVICE.type == "cuda" else (1, 7)


@pytest.fixture(params=["torch", *(pytest.param(name, marks=on_gpu) for name in ("dense", "portable"))])
def backend(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "portable":
        monkeypatch.setattr("m3q.kernels.dense_backend.portable", True)
    return request.param.replace("portable", "dense")


def random_linear(backend, shape, bits=6, group=128, dtype=torch.bfloat16):
    matrix, (decoded,) = random_integers(shape, [bits], group)
    return PackedLinear("linear", matrix, dtype, backend), decoded


def check(layer, decoded, counts=TOKENS, dtype=torch.bfloat16):
    for tokens in counts:
        inputs = torch.randn(2, tokens, decoded.shape[1] + 1, device=DEVICE).to(dtype)[:1, :, 1:]  # not aligned
        assert_rows_close(layer(inputs), inputs.double() @ decoded.T)


@pytest.mark.parametrize("bits", INTEGER_BIT_WIDTHS)
def test_linear_matches_at_every_batch_size(backend, bits):
    check(*random_linear(backend, (640, 2432), bits), (0, *TOKENS))


@on_gpu
@pytest.mark.parametrize("bits", [4, 6])
def test_humming_matches(bits):
    pytest.importorskip("humming")
    check(*random_linear("humming", (640, 768), bits), (1, 7))


@pytest.mark.parametrize("shape", [(25008, 128), (37, 96), (64, 416)], ids=str)
def test_shard_of_any_shape(backend, shape):
    check(*random_linear(backend, shape, 5, group=32))


@pytest.mark.parametrize("group", GROUP_SIZES)
def test_f16_in_every_group_size(backend, group):
    check(*random_linear(backend, (96, 1280), group=group, dtype=torch.float16), dtype=torch.float16)


@on_gpu
def test_head_is_multiplied_within_the_bound_on_scratch_memory():
    from m3q.kernels.dense_backend import DECODED_BYTES

    layer, decoded = random_linear("dense", (50016, 6144), 8)
    check(layer, decoded, (1, 64, 333))
    inputs = torch.randn(333, 6144, device=DEVICE).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    outputs = layer(inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= DECODED_BYTES < 2 * decoded.numel()
    assert outputs.shape == (333, 50016)


@on_gpu
@pytest.mark.parametrize("tokens", [1, 12, 64, 333])
def test_chain_of_layers_replays_exactly_as_it_runs_one_at_a_time(backend, tokens):
    """Each kernel starts before the last has finished, and the allocator reuses their buffers."""
    layers = 8 * [random_linear(backend, shape)[0] for shape in ((4096, 2048), (256, 4096), (2048, 256))]
    inputs, graph = torch.randn(tokens, 2048, device=DEVICE).bfloat16(), torch.cuda.CUDAGraph()

    def chain(between=lambda: None):
        hidden = inputs
        for layer in layers:
            hidden = layer(hidden)
            between()
        return hidden

    chain()
    with torch.cuda.graph(graph):
        outputs = chain()
    for _ in range(5):
        inputs.normal_()
        graph.replay()
        assert torch.equal(outputs, chain(torch.cuda.synchronize))


@on_gpu
def test_torch_compile_takes_the_layer_whole_at_any_batch_size():
    layer, decoded = random_linear("dense", (100, 256))
    compiled = torch.compile(lambda inputs: layer(inputs) * 2, fullgraph=True, dynamic=True)
    check(compiled, 2 * decoded, (5, 90, 333))


@pytest.mark.parametrize("shape", [(96, 256), (70, 160)], ids=str)
def test_repacking_in_pieces_gives_the_whole_matrix_in_tiles(monkeypatch, shape):
    backend = pytest.importorskip("m3q.kernels.dense_backend")
    monkeypatch.setattr(backend, "_REPACKED_WEIGHTS", 64 * 256)
    matrix, _ = random_integers(shape, [6], 32)
    codes = torch.nn.functional.pad(matrix.codes(0), (0, 256 - shape[1], 0, 96 - shape[0]))
    scales = torch.nn.functional.pad(matrix.scales[0].bfloat16(), (0, 8 - shape[1] // 32, 0, 96 - shape[0]))
    found_words, found_scales = backend.tiled(matrix, torch.bfloat16)
    assert torch.equal(found_words.flatten(), tiled_words(codes, 6, is_gated=False).flatten())
    assert torch.equal(found_scales.flatten(), tiled_scales(scales, is_gated=False).flatten())
    assert (found_words.data_ptr() == matrix.words.data_ptr()) == (shape == (96, 256))
