"""The tiled order, read back as a lane of `integer.cuh` or `trellis.cu` reads it."""

from itertools import product

import pytest
import torch

from m3q.configs.plan import INTEGER_BIT_WIDTHS
from m3q.kernels.tiles import tiled_rings, tiled_scales, tiled_words


def pair(words, bits, number):
    spare, scattered = 16 % bits, number - 16 // bits * bits
    if scattered >= 0:
        tops = [[word >> end - spare & 2**spare - 1 for word in words] for end in (16, 32)]
        low, high = (sum(top << i * spare for i, top in enumerate(half)) >> scattered * bits for half in tops)
        return low % 2**bits | high << 16
    return words[number // (16 // bits)] >> number % (16 // bits) * bits


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("bits", INTEGER_BIT_WIDTHS)
def test_each_register_of_each_lane_gets_its_codes_and_scale(bits, is_gated):
    codes = torch.randint(2**bits, (64, 256), dtype=torch.uint8, generator=torch.Generator().manual_seed(bits))
    words = tiled_words(codes, bits, is_gated).transpose(2, 3).reshape(2, 2, 32, 4, bits).tolist()
    scales, expected = tiled_scales(torch.arange(128).view(64, 2), is_gated).tolist(), codes.tolist()
    for unit, step, lane, piece, number in product(range(2), range(2), range(32), range(4), range(16)):
        tile, half, group = number >> 2 & 1, number & 1, lane // 4
        row = 32 * tile + 16 * unit + 2 * group + half if is_gated else 32 * unit + 4 * group + 2 * tile + half
        column = 128 * step + 32 * piece + lane % 4 * 8 + (number >> 3) * 4 + (number & 2)
        both = pair(words[unit][step][lane][piece], bits, number) ^ 0x800080 * (bits == 8)
        assert [both % 2**bits, (both >> 16) % 2**bits] == expected[row][column : column + 2]
        assert scales[unit][step][group][tile][half] == 2 * row + step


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
