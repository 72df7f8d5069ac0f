import pytest

from m3q.configs.gpus import GIB, Gpus
from m3q.configs.units import parse_count, parse_size
from m3q.errors import InputError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 170 * 10**9) for text in ("170GB", "170 gb", " 170G ", "170\xa0GB", "0.17TB", ".17 TB", "170,000 MB")),
        *((text, 170 * 2**30) for text in ("170 GiB", "170gib", "170Gi", "174 080 MiB")),
        ("1_500_000 bytes", 1_500_000),
    ],
)
def test_size_as_people_type_it(text, size):
    assert parse_size(text, "--size") == size


@pytest.mark.parametrize("text", ["170", "", "0GB", "-1GB", "nanGB", "1,5 TB", "1,250 TB", "0,125 MB", "170 GBs"])
def test_size_that_is_unclear_is_refused(text):
    with pytest.raises(InputError, match=r"--size is .*170GB"):
        parse_size(text, "--size")


@pytest.mark.parametrize("text", ["40960", "40k", "40 K", "40,960", "40 960", "40_960", "40960.0"])
def test_count_as_people_type_it(text):
    assert parse_count(text, "--context") == 40960


@pytest.mark.parametrize("text", ["40.960", "40.000", "0", "4,5k", "many", ""])
def test_count_that_is_unclear_is_refused(text):
    with pytest.raises(InputError, match=r"--context is .*40960"):
        parse_count(text, "--context")


@pytest.mark.parametrize(
    ("text", "count", "gib"),
    [
        *((text, 2, 94.9) for text in ("2x96GB", "2×96gb", " 2 X 96 G", "2*96GB", "96GBx2", "96 GB × 2")),
        ("2xRTX-PRO-6000", 2, 94.9),
        ("2x NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 2, 94.9),
        ("2 × 96 GiB", 2, 96),
        ("3x100GB", 3, 98.5),
        *((text, 8, 79.1) for text in ("8xH100", "h100x8", "8 x NVIDIA H100 80GB HBM3", "8xA100-SXM4-80GB")),
        *((text, 1, 23.5) for text in ("RTX4090", "NVIDIA GeForce RTX 4090")),
        *((text, 4, 23.5) for text in ("rtx4090x4", "4x4090", "4090x4", "4 x RTX 3090", "4x3090")),
        ("5090", 1, 31.3),
        *((text, 2, 119.6) for text in ("2xDGX-Spark", "2x NVIDIA GB10", "2 x spark")),
    ],
)
def test_gpus_as_people_type_them(text, count, gib):
    gpus = Gpus.parse(text)
    assert (gpus.count, gpus.each_bytes / GIB) == (count, pytest.approx(gib))


def test_cards_have_their_compute_capability():
    cards = {"8x3090": 8.6, "4090": 8.9, "H200": 9.0, "B300": 10.3, "2x96GB": 12.0, "DGX-Spark": 12.1, "100GB": None}
    assert {text: Gpus.parse(text).compute_capability for text in cards} == cards


def test_gpus_that_are_spelled_out_keep_their_memory_and_capability():
    here = Gpus(2, 101_974_081_536, 12.0, "NVIDIA RTX PRO 6000")
    read = Gpus.parse(here.spelled_out)
    assert (read.count, read.compute_capability) == (2, 12.0) and 0 <= read.each_bytes - here.each_bytes < GIB / 100


def test_bare_size_has_the_number_formats_of_the_card_that_it_stands_for():
    assert [Gpus.parse(text).has_fp8 for text in ("2x40GB", "2xA100", "2x80GB")] == [False, False, True]


@pytest.mark.parametrize("text", ["", "2", "2x96", "0x96GB", "2x0GB", "2x96GBx4", "2xH900", "1x96GB,1x24GB"])
def test_gpus_that_are_unclear_are_refused(text):
    with pytest.raises(InputError, match=r"--gpus is .*2x96GB"):
        Gpus.parse(text)
