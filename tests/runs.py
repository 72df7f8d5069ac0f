"""Run m3q's commands on tiny checkpoints, and read the result back without m3q's help."""

import errno
import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import typer.testing
from typer.testing import CliRunner

from m3q.cli.app import app
from tests import tiny

# The runner builds the whole command line anew for each call, which takes as long as a tiny `verify`.
typer.testing._get_command = cache(typer.testing._get_command)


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


def windows_file(folder):
    data = folder / "windows.jsonl"
    if not data.exists():
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in tiny.windows(32, 48, 5).tolist()))
    return data


def arguments(source, output, *flags, calibrated=True):
    """Later flags override these."""
    calibration = ["--calib", windows_file(output.parent)] if calibrated else []
    return list(map(str, ["quantize", source, "-o", output, "--bits", 3.2, "--device", "cpu", *calibration, *flags]))


def command(*words, status=0, folder=None):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == status, result.stderr + result.stdout
    return Run(result.exit_code, result.stdout, result.stderr, folder)


def quantize(source, output, *flags, status=0, calibrated=True, cache=False):
    """It measures for itself, unless `cache` lets it take another run's measurement."""
    words = arguments(source, output, *flags, *([] if cache else ["--fresh"]), calibrated=calibrated)
    return command(*words, status=status, folder=output)


def convert(source, output, target="vllm-native", *flags, status=0):
    words = "convert", source, "-o", output, "--target", target, "--device", "cpu", *flags
    return command(*words, status=status, folder=output)


def evaluate(checkpoint, output, tasks, *flags, status=0):
    """The report, or with a status of 2 the error."""
    words = "eval", checkpoint, "-o", output, "--tasks", tasks, "--device", "cpu", "--json", *flags
    return json.loads(command(*words, status=status).stdout)


def verify(folder, *flags, status=0):
    report = json.loads(command("verify", folder, "--json", *flags, status=status).stdout)
    assert report["ok"] == (status == 0) == (not report["problems"])
    return report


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
        entry = settings | settings["extra_config"][module]
        columns = groups * entry["group_size"]
        linear = QuantLinear(entry["bits"], entry["group_size"], columns, rows, False)
        for suffix in ("qweight", "qzeros", "scales"):
            getattr(linear, suffix).copy_(tensors.pop(f"{module}.{suffix}"))
        linear.scales = linear.scales.float()  # it multiplies in the scales' type
        tensors[f"{module}.weight"] = linear(torch.eye(columns)).T
    return tensors


def decoded_by_compressed_tensors(folder):
    """Every tensor, with quantized matrices run through the library's decoder, by the scheme that the config gives."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.utils import match_name

    tensors, section = tiny.read(folder), json.loads((folder / "config.json").read_text())["quantization_config"]
    is_modelopt = section["quant_method"] == "modelopt"
    groups = [] if is_modelopt else QuantizationConfig.model_validate(section).config_groups.values()
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        parts = {name[len(module) + 1 :]: tensors.pop(name) for name in list(tensors) if name.startswith(f"{module}.")}
        if not is_modelopt:
            (scheme,) = [group for group in groups if any(match_name(module, target) for target in group.targets)]
            name = scheme.format
        elif "weight_scale_2" in parts:
            scheme, name = preset_name_to_scheme("NVFP4A16", ["Linear"]), "nvfp4-pack-quantized"
            parts |= {"weight_packed": parts["weight"], "weight_global_scale": 1 / parts["weight_scale_2"]}
        else:
            scheme, name = preset_name_to_scheme("MXFP8", ["Linear"]), "mxfp8-quantized"
        if name == "pack-quantized":
            parts["weight_scale"] = parts["weight_scale"].float()
        tensors[f"{module}.weight"] = BaseCompressor.get_value_from_registry(name).decompress(parts, scheme)["weight"]
    return tensors


def logits(folder, count=32):
    """By transformers' whole-model pass, on windows that were not calibrated on."""
    with torch.no_grad():
        return tiny.load(folder)(input_ids=tiny.windows(count, 48, seed=6)).logits


def kl_from_source(source, output, decode=decoded_by_auto_round):
    """Without the worst 1% of tokens: in a tiny model, one routing choice that flips by chance outweighs the rest."""
    twin = shutil.copytree(source, output.with_name(f"{output.name}-decoded"))
    tensors = decode(output)
    for name in [name for name in tiny.read(source) if name.endswith("put_linear.weight")]:  # granite's stacks
        parts = ("gate", "up") if "input_linear" in name else ("down",)
        block = name.rsplit(".", 2)[0]
        tensors[name] = torch.stack(
            [torch.cat([tensors.pop(f"{block}.experts.{n}.{part}_proj.weight") for part in parts]) for n in range(8)]
        )
    tiny.save(twin, {name: tensor for name, tensor in tensors.items() if not name.endswith((".k_scale", ".v_scale"))})
    expected, found = (logits(folder).log_softmax(-1) for folder in (source, twin))
    by_token = (expected.exp() * (expected - found)).sum(-1).flatten().sort().values
    return by_token[: len(by_token) * 99 // 100].mean().item()


def edited(folder, copy, tensors=None, config=None):
    """A copy of a checkpoint, after `tensors(all of them)` and `config(its config)`, with no manifest to betray it."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("m3q-manifest.json"))
    if tensors:
        tensors(found := tiny.read(copy))
        tiny.save(copy, found)
    if config:
        config(found := json.loads((copy / "config.json").read_text()))
        (copy / "config.json").write_text(json.dumps(found))
    return copy


class FailingRenames:
    """Every durable step ends in a rename. This fails the nth, or the first to a given name, and all after it."""

    def __init__(self, patch, at):
        self.count, self.failed, replace = 0, False, Path.replace

        def replace_or_fail(path, target):
            self.failed |= at in (self.count, target.name)
            self.count += 1
            if self.failed:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(path, target)

        patch.setattr(Path, "replace", replace_or_fail)
