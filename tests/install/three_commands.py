"""What a new user types, one command after the other, in an empty folder."""

import json
import os
import subprocess

from tests.eval import tasks


def run_three_commands(program, source, scratch, **environment):
    """Returns the file that `m3q` was imported from. The tiny model and a local GSM8K stand in for downloads."""
    (scratch / "empty").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment

    def run(*words):
        return subprocess.check_output(list(map(str, words)), cwd=scratch / "empty", env=environment, text=True)

    run(program, "quantize", source, "--bits", 3.2, "--samples", 2, "--seq-len", 64)
    run(program, "convert", "--target", "vllm-native")
    data = "--data", tasks.gsm8k_folder(scratch / "data", 8), "--limit", 2, "--max-tokens", 4
    report = json.loads(run(program, "eval", "--tasks", "gsm8k,kl", "--seq-len", 32, *data, "--json"))
    assert report["checkpoints"][0]["name"].endswith("-3.2bit-vllm-native")
    assert report["results"]["gsm8k"]["samples"] == 2 and report["results"]["kl"]["candidate"] > 0
    assert run(program, "--version").startswith("m3q ")
    python = program.read_text().splitlines()[0].removeprefix("#!")
    return run(python, "-c", "import m3q; print(m3q.__file__)").strip()
