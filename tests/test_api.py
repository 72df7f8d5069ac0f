"""The public Python API. Programs written against it must keep working, so its names and keys are spelled out here."""

import json
import re
from pathlib import Path

import pytest

from m3q import api
from tests import runs

WRITTEN = {"output", "expert_bits", "stored_bits", "total_bytes", "unreached_experts", "seconds", "next", "widths"}


def by_command(*words):
    return json.loads(runs.command(words[0], "--json", *words[1:]).stdout)


def test_the_manual_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    assert set(re.findall(r"^\| `(\w+)", page, re.MULTILINE)) == set(api.__all__) <= vars(api).keys()


def test_functions_do_what_the_commands_do(trained, tmp_path, capsys):
    source, data = trained("m3"), runs.windows_file(tmp_path)
    settings = {"calib": data, "samples": 4, "effort": "fast", "device": "cpu", "max_memory": "2 GiB"}
    made = api.quantize(source, bits=3.2, mix="expert", output=tmp_path / "ours", **settings)
    assert made.keys() >= WRITTEN and capsys.readouterr().out == ""
    assert runs.contents(tmp_path / "ours") == runs.contents(
        runs.quantize(source, tmp_path / "theirs", "--samples", 4).folder
    )

    native = api.convert(made["output"], target="vllm-native", output=str(tmp_path / "native"), text_only=True)
    assert native.keys() >= WRITTEN | {"target", "quant_method", "description", "needs_plugin", "notes", "left_out"}
    folder = native["output"]
    assert api.verify(folder, source=source) == by_command("verify", folder, "--source", source)
    assert api.inspect(folder) == by_command("inspect", folder)
    assert api.plan(source, gpus="2x96GB", context="4k") == by_command(
        "plan", source, "--gpus", "2x96GB", "--context", 4096
    )
    served = api.serve_command(folder, gpus=2, cache="fp8", vllm_args=["--port", "1"])
    assert served == api.serve_command(folder, gpus="2x96GB", cache="fp8", vllm_args="--port 1")
    assert served == by_command("serve", folder, "--print", "--gpus", 2, "--cache", "fp8", "--", "--port", 1)
    report = api.evaluate(folder, tasks=["kl"], limit=1, seq_len=16, max_kl=0, output=tmp_path / "report")
    assert not report["ok"] and report["results"]["kl"]["candidate"] > 0
    assert api.rehearse(source, size="5MB", output=tmp_path / "rehearsal", **settings)["rehearsed_layers"] == 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bit": 3}, "no setting 'bit'"),
        ({"bits": "3"}, "--bits is '3'"),
        ({"bits": 3, "effort": "most"}, "rtn, fast, standard, best"),
        ({"size": "170"}, "--size is '170'"),
        ({"bits": 3, "samples": 1.5}, "--samples is 1.5"),
        ({"bits": 3, "devices": [98, 99]}, "cuda:98"),
    ],
)
def test_bad_settings_raise_input_errors(trained, tmp_path, settings, words):
    with pytest.raises(api.InputError, match=words):
        api.quantize(trained("m2"), output=tmp_path / "out", **settings)
