import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from m3q.checkpoint.reader import INDEX_FILE, Checkpoint
from m3q.checkpoint.writer import write_shard
from m3q.errors import InputError
from m3q.formats.base import DTYPES
from tests import tiny

SHARD = "model-00002-of-00002.safetensors"


def test_reader_agrees_with_the_safetensors_library(trained):
    checkpoint, expected = Checkpoint.open(trained("granite")), tiny.read(trained("granite"))
    assert checkpoint.tensors.keys() == expected.keys()
    assert all(torch.equal(checkpoint.read(name), tensor) for name, tensor in expected.items())
    stack = "model.layers.1.block_sparse_moe.input_linear.weight"
    assert torch.equal(checkpoint.read(stack, index=5), expected[stack][5])


def test_the_safetensors_library_reads_what_the_writer_writes(tmp_path):
    tensors = {name: torch.arange(1, 4).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "strided": torch.arange(6).view(2, 3).T}
    write_shard(tmp_path / "shard.safetensors", tensors)
    loaded = load_file(tmp_path / "shard.safetensors")
    assert {k: (t.dtype, t.float().tolist()) for k, t in loaded.items()} == {
        k: (t.dtype, t.float().tolist()) for k, t in tensors.items()
    }


def edit_index(folder, change):
    index = json.loads((folder / INDEX_FILE).read_text())
    change(index["weight_map"])
    (folder / INDEX_FILE).write_text(json.dumps(index))


def write_header(folder, header, data=b"\0" * 8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / SHARD).write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]), f"{SHARD} is cut short"),
        (lambda f: (f / SHARD).write_bytes(b""), f"{SHARD} is cut short"),
        (lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda f: write_header(f, b"[" * 200_000), "nested deeper than the limit"),
        (lambda f: write_header(f, b"{"), "not valid JSON"),
        (lambda f: write_header(f, {"a": entry([1] * 99 + [2], 0, 8)}), "a has a damaged entry"),
        (lambda f: write_header(f, {"a": entry([0, 10**30], 0, 0)}), "a has a damaged entry"),
        (lambda f: write_header(f, {"a": entry([1], 4, 8)}), "4 bytes that belong to no tensor"),
        (lambda f: write_header(f, {"a" * 256: entry([2], 0, 8)}), "longer than the limit of 255"),
        (lambda f: edit_index(f, lambda m: m.update(x=str(f / SHARD))), "points outside"),
        (lambda f: edit_index(f, lambda m: m.update(x="a\0b")), "control characters"),
        (lambda f: [(f / "up").symlink_to(".."), edit_index(f, lambda m: m.update(x="up/a"))], "points outside"),
        (lambda f: write_header(f, {"a": entry([3], 0, 8)}), "a has a damaged entry"),
        (lambda f: write_header(f, {"a": entry([2], 0, 8), "b": entry([1], 4, 8)}), "b overlaps"),
        (lambda f: write_header(f, {"a": entry([2], -8, 0)}), "a overlaps"),
        (lambda f: edit_index(f, lambda m: m.update(x="../other.safetensors")), "points outside"),
        (lambda f: edit_index(f, lambda m: m.update(x=SHARD)), "lists x"),
        (lambda f: edit_index(f, lambda m: m.pop("lm_head.weight")), "holds lm_head.weight"),
        (lambda f: (f / INDEX_FILE).unlink(), "does not load pickled"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
    ],
)
def test_damaged_checkpoint_is_refused_by_name(editable, damage, message):
    folder = editable("m2")
    damage(folder)
    with pytest.raises(InputError, match=message):
        Checkpoint.open(folder)


def test_fingerprint_follows_the_weights_and_not_the_place(trained, editable, tmp_path):
    original = Checkpoint.open(trained("m2")).fingerprint()
    assert Checkpoint.open(shutil.copytree(trained("m2"), tmp_path / "moved")).fingerprint() == original
    retrained = editable("m2", lambda tensors: tensors["lm_head.weight"].mul_(2))
    assert Checkpoint.open(retrained).fingerprint() != original
