import pytest
import torch

from m3q.formats import bitstream


def test_three_bit_codes_straddle_words():
    words = bitstream.pack(torch.arange(8, dtype=torch.uint8).repeat(4), 3)
    assert [word & 0xFFFFFFFF for word in words.tolist()] == [0x88FAC688, 0xC688FAC6, 0xFAC688FA]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (3, 96), (5, 256)])
def test_random_rows_match_big_integer_arithmetic_and_unpack(bits, rows, columns):
    generator = torch.Generator().manual_seed(bits * columns)
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8, generator=generator)
    words = bitstream.pack(codes, bits)
    for row, packed in zip(codes.tolist(), words, strict=True):
        number = sum(code << (position * bits) for position, code in enumerate(row))
        assert packed.numpy().tobytes() == number.to_bytes(columns * bits // 8, "little")
    assert torch.equal(bitstream.unpack(words, bits), codes)
