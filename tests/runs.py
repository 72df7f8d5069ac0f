"""Run `m3q quantize` on tiny checkpoints, and read the result back without m3q's help."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from typer.testing import CliRunner

from m3q.cli.app import app
from tests import tiny


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    folder: Path

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    @property
    def manifest(self):
        return self.json("m3q-manifest.json")


def arguments(source, output, *flags, calibrated=True):
    """Later flags override these."""
    data = output.parent / "windows.jsonl"
    if calibrated and not data.exists():
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in tiny.windows(32, 48, 5).tolist()))
    calibration = ["--calib", data] if calibrated else []
    return list(map(str, ["quantize", source, "-o", output, "--bits", 3.2, "--device", "cpu", *calibration, *flags]))


def quantize(source, output, *flags, status=0, calibrated=True):
    result = CliRunner().invoke(app, arguments(source, output, *flags, calibrated=calibrated))
    assert result.exit_code == status, result.stderr
    return Run(result.exit_code, result.stdout, result.stderr, output)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bits_of(tensors, module):
    return tensors[f"{module}.qzeros"].shape[1] * 32 // tensors[f"{module}.scales"].shape[1]


def decoded_by_auto_round(folder):
    """Every tensor, with packed matrices run through auto-round's own layer."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    tensors = tiny.read(folder)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        groups, rows = tensors[f"{module}.scales"].shape
        columns = groups * settings["group_size"]
        linear = QuantLinear(settings["extra_config"][module]["bits"], settings["group_size"], columns, rows, False)
        for suffix in ("qweight", "qzeros", "scales"):
            getattr(linear, suffix).copy_(tensors.pop(f"{module}.{suffix}"))
        tensors[f"{module}.weight"] = linear(torch.eye(columns)).T
    return tensors


def kl_from_source(source, output):
    """By transformers' whole-model pass, on windows that were not calibrated on."""
    twin = shutil.copytree(source, output.with_name(f"{output.name}-decoded"))
    tensors = decoded_by_auto_round(output)
    for name in [name for name in tiny.read(source) if name.endswith("put_linear.weight")]:  # granite's stacks
        parts = ("gate", "up") if "input_linear" in name else ("down",)
        block = name.rsplit(".", 2)[0]
        tensors[name] = torch.stack(
            [torch.cat([tensors.pop(f"{block}.experts.{n}.{part}_proj.weight") for part in parts]) for n in range(8)]
        )
    tiny.save(twin, tensors)
    windows = tiny.windows(32, 48, seed=6)
    with torch.no_grad():
        expected, found = (tiny.load(folder)(input_ids=windows).logits.log_softmax(-1) for folder in (source, twin))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()
