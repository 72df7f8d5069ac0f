"""What tests/real.py generates is what was published."""

import json
import os
from pathlib import Path

import pytest

from tests import real

LEFT_OUT = {
    *("transformers_version", "version", "use_cache", "batch_size", "low_gpu_mem_usage"),
    *("attention_dropout", "initializer_factor", "initializer_range", "num_reward_heads"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("image_grid_pinpoints", "process_image_mode"),
}


@pytest.mark.parametrize("name", real.TOTALS)
def test_official_release_has_its_published_tensor_count_and_size(name):
    specs = real.specs(name)
    assert (len(specs), sum(spec.nbytes for spec in specs.values())) == real.TOTALS[name]


def test_3_2_bit_m3_has_its_published_tensor_count():
    assert len(real.published()[1]) == 68_372


def read(kind, name):
    def without_left_out(fields):
        return {key: value for key, value in fields.items() if key not in LEFT_OUT}

    path = Path(os.environ["M3Q_SHARED"], "minimax", kind, f"{name}.json")
    return json.loads(path.read_text(), object_hook=without_left_out)


def listed_tensors(name):
    return {
        pattern["name"].format(L=layer, E=expert): pattern
        for pattern in read("tensors", name)["patterns"]
        for layer in pattern["layers"] or [None]
        for expert in range(pattern["experts"] or 1)
    }


@pytest.mark.skipif("M3Q_SHARED" not in os.environ, reason="M3Q_SHARED does not name a folder of the real files")
def test_configs_and_tensors_equal_the_real_files():
    for name in (*real.TOTALS, real.NVIDIA_M2):
        assert real.config(name) == read("configs", name), name
    for name in real.TOTALS:
        listed = {key: (entry["dtype"], tuple(entry["shape"])) for key, entry in listed_tensors(name).items()}
        assert {key: (spec.dtype, spec.shape) for key, spec in real.specs(name).items()} == listed, name

    config, specs = real.published()
    section, excerpt = config["quantization_config"], read("configs", "published-3.2bit.quantization_config.excerpt")
    assert excerpt.pop("extra_config").keys() <= section.pop("extra_config").keys()
    assert section == excerpt
    listed = listed_tensors("published-3.2bit")
    assert specs.keys() == listed.keys()
    for key, entry in listed.items():  # null stands for what is not known
        assert entry["dtype"] in (None, specs[key].dtype) and entry["shape"] in (None, list(specs[key].shape)), key
