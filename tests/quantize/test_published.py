"""The size and memory models, against the real inventories and the figures that others have published."""

import math
from dataclasses import replace

import pytest

from m3q.configs.budget import Cache
from m3q.configs.gpus import GIB
from m3q.formats.table import INT, format_named
from m3q.models.memory import EAGER_OVERHEAD, Layout, Load, fullest_share
from m3q.models.roles import DENSE_KINDS, Kind
from m3q.models.sizes import Blueprint, Build
from tests import real


@pytest.fixture(scope="module")
def m3():
    return Blueprint.of(real.config("MiniMax-M3"))


def test_sizes_of_nvidias_and_amds_fp4_checkpoints(m3):
    nvidia = Build.uniform(
        m3, format_named("nvfp4").scheme(), dict.fromkeys(DENSE_KINDS | {Kind.INDEXER}, format_named("mxfp8").scheme())
    )
    amd = Build.uniform(m3, format_named("mxfp4").scheme(), {Kind.SHARED_EXPERT: format_named("mxfp4").scheme()})
    assert [round(build.total_bytes / 1e9, 1) for build in (nvidia, amd)] == [250.1, 242.7]


@pytest.mark.parametrize("name", ["MiniMax-M2.7", "MiniMax-M3", "MiniMax-M3-MXFP8", "MiniMax-M3.1-Flash"])
def test_size_of_each_source_follows_from_its_config(name):
    config = real.config(name)
    stored = sum(spec.nbytes for spec in real.specs(name).values())
    assert Build.source(Blueprint.of(config)).total_bytes == pytest.approx(stored, rel=0.001)


def test_memory_and_cache_of_the_published_3_2_bit_m3(m3):
    # Its widths are not all known, so their mean is taken from its size, less the 4.1 GB that it stores twice.
    def at(bits):
        return Build.uniform(m3, INT.scheme(bits, 128), dict.fromkeys(DENSE_KINDS, INT.scheme(4, 128)))

    bits = 3 + (188_642_342_656 - 4.1e9 - at(3).total_bytes) / (at(4).total_bytes - at(3).total_bytes)
    assert math.isclose(bits, 3.2, abs_tol=0.03)
    # Its loader decodes q, k and v, keeps the zero points, and runs in eager mode at a utilization of 0.97.
    packed = {role: scheme for role, scheme in at(bits).others.items() if role.part not in ("q", "k", "v")}
    build = replace(at(bits), others=packed)
    zeros = sum(build.expert_bytes(layer) - build.expert_bytes(layer, in_file=False) for layer in build.layer_bits) / 2
    place = build, Layout(2, 1, True), Load(40_960, 1, (Cache.BF16, Cache.BF16), vision=False)
    graphs = fullest_share(*place, 0).headroom_bytes - EAGER_OVERHEAD
    share = fullest_share(*place, 0.97 * 95 * GIB - zeros + graphs)
    assert (share.weights_bytes + zeros) / GIB == pytest.approx(87.6, abs=0.1)
    assert share.cache_tokens == pytest.approx(46_464, rel=0.02)
