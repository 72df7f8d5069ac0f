"""Write `VERSION.zip`: one of everything that users store. Run `python -m tests.stored.make` for each release."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest

from m3q import __version__
from tests import runs, tiny

QUANTIZE = "quantize", "source", "--bits", 3.2, "--group-size", 32, "--calib", "windows.jsonl", "--samples", 2
QUANTIZE += "--effort", "standard", "--device", "cpu", "--fresh"
EVALUATE = "eval", "native", "--tasks", "kl,needle", "--text", "text.txt", "--limit", 1, "--seq-len", 32
EVALUATE += "--context", 300, "--max-tokens", 2, "--device", "cpu", "-o", "report"
STOPPED_AT = {"half-measured": "metric-0.safetensors", "half-tuned": "report-1.json"}


def make_everything():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.build(Path("source"), tiny.m2_config(**sizes, num_local_experts=4))
    runs.windows_file(Path())
    Path("text.txt").write_text("The ferry leaves at nine, and the last bus meets it. " * 4)
    Path("pins.json").write_text('{"pins": [{"layers": 1, "experts": 0, "bits": 8}]}')
    runs.command("plan", "source", "--plan", "pins.json", "--bits", 3.5, "--group-size", 32, "-o", "plan.json")
    runs.command(*QUANTIZE, "-o", "quantized")
    runs.command("convert", "quantized", "--target", "vllm-native", "-o", "native")
    runs.command("convert", "quantized", "--target", "nvfp4", "--effort", "rtn", "-o", "nvfp4")
    runs.command(*EVALUATE)
    for folder, step in STOPPED_AT.items():
        with pytest.MonkeyPatch.context() as patch:
            runs.FailingRenames(patch, at=step)
            runs.command(*QUANTIZE, "-o", folder, status=1)


def decoded_rows(folder):
    """Every 16th row of each weight, as this release decodes it."""
    tensors = tiny.read(runs.convert(folder, Path("decoded"), "bf16").folder)
    shutil.rmtree("decoded")
    return {name: tensor[::16].contiguous() for name, tensor in tensors.items()}


def make_trellis():
    """Every width of the trellis, beside dense matrices, a head and an embedding that are packed."""
    tiny.build(Path("wide"), tiny.m2_config(1, hidden_size=128, intermediate_size=128, num_local_experts=4))
    widths = {"0": {"gate_up": [1.5, 2, 2.5, 3], "down": [3.5, 4, 8, 3]}}
    pins = [{"role": role, "bits": bits} for role, bits in (("attention", 5), ("head", 6), ("embedding", 8))]
    Path("wide/plan.json").write_text(json.dumps({"layers": widths, "pins": pins}))
    flags = "--format", "trellis", "--plan", "wide/plan.json", "--effort", "rtn", "--device", "cpu"
    runs.command("quantize", "wide", *flags, "-o", "trellis")
    shutil.rmtree("wide")
    tiny.save_file(decoded_rows(Path("trellis")), "trellis-rows.safetensors")


def main():
    with (
        zipfile.ZipFile(Path(__file__).with_name(f"{__version__}.zip"), "x", zipfile.ZIP_LZMA) as archive,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        os.environ["M3Q_CACHE"] = "cache"
        make_everything()
        make_trellis()
        for name, content in sorted(runs.contents(Path()).items()):
            archive.writestr(zipfile.ZipInfo(name), content.replace(f"{Path.cwd()}/".encode(), b""), zipfile.ZIP_LZMA)


if __name__ == "__main__":
    main()
