"""The real MiniMax checkpoints, as far as their configs and tensor inventories tell."""

import json
import math
import random

from benchmarks.generate import write_hollow_shard
from m3q.checkpoint.writer import write_index
from m3q.formats.base import TensorSpec
from m3q.formats.table import INT


def real_tensors(shared, name):
    inventory = json.loads((shared / "minimax/tensors" / f"{name}.json").read_text())
    tensors = {
        pattern["name"].format(L=layer, E=expert): pattern
        for pattern in inventory["patterns"]
        for layer in pattern["layers"] or [None]
        for expert in range(pattern["experts"] or 1)
    }
    assert len(tensors) == inventory["total_tensors"]
    return tensors


def real_config(shared, name):
    return json.loads((shared / "minimax/configs" / f"{name}.json").read_text())


def real_specs(shared, name):
    return {key: TensorSpec(t["dtype"], tuple(t["shape"])) for key, t in real_tensors(shared, name).items()}


def published(shared):
    """The config and headers of the published 3.2-bit M3. Its widths are not known, so they are drawn."""
    section = real_config(shared, "published-3.2bit.quantization_config.excerpt")
    section["extra_config"] = {key: entry for key, entry in section["extra_config"].items() if "*" in key}
    specs = {}
    for name, pattern in real_tensors(shared, "published-3.2bit").items():
        module, _, suffix = name.rpartition(".")
        if suffix in ("qweight", "qzeros", "scales"):
            bits = (
                random.Random(module.replace("up_proj", "gate_proj")).choice([2, 3, 4, 8]) if ".experts." in name else 4
            )
            shape = (pattern["out_features"], pattern["in_features"])
            specs[name] = INT.scheme(bits, 128).layout(shape)[suffix]
            section["extra_config"][module] = {"bits": bits}
        else:
            specs[name] = TensorSpec(pattern["dtype"] or "F32", tuple(pattern["shape"]))
    return real_config(shared, "MiniMax-M3") | {"quantization_config": section}, specs


def write_hollow(folder, config, specs, shards=40):
    """A checkpoint of full size in sparse files, which take no disk."""
    folder.mkdir()
    names, size = list(specs), math.ceil(len(specs) / shards)
    parts = {f"part-{start:06d}.safetensors": names[start : start + size] for start in range(0, len(names), size)}
    for shard, held in parts.items():
        write_hollow_shard(folder / shard, {name: specs[name] for name in held})
    write_index(folder, list(parts))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
