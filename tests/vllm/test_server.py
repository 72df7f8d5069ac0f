"""`m3q serve` as a process, with the `openai` client and with `m3q eval`."""

import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version

import psutil
import pytest

from m3q.data import sandbox
from tests import runs
from tests.eval import tasks
from tests.vllm import engine

CPU_FLAGS = [
    *("--dtype", "float32", "--enforce-eager", '-cc.custom_ops=["none"]'),
    *("--max-model-len", "256", "--max-num-seqs", "2", "--max-num-batched-tokens", "256"),
    *("--kv-cache-memory-bytes", str(2**26), "--served-model-name", "model"),
]


@contextmanager
def served(folder, *flags):
    import openai

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "m3q", "serve", folder, "--", "--port", str(port), *CPU_FLAGS, *flags]
    server = psutil.Popen(command, env=os.environ | engine.ENVIRONMENT, stdin=subprocess.DEVNULL)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        deadline = time.monotonic() + engine.TIMEOUT_SECONDS
        while True:
            assert server.poll() is None and time.monotonic() < deadline, "the server did not come up"
            with suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(1)
        yield client
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def replies(folder, question, tokens):
    """The same request, streamed and not."""
    request = {"model": "model", "messages": [{"role": "user", "content": question}], "temperature": 0}
    with served(folder) as client:
        whole = client.chat.completions.create(**request, max_tokens=tokens).choices[0].message.content
        chunks = client.chat.completions.create(**request, max_tokens=tokens, stream=True)
        return whole, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.every_release
@pytest.mark.skipif("M3Q_GRANITE" not in os.environ, reason="set M3Q_GRANITE to the output of `make demo`")
def test_real_granite_answers_a_chat_request_streamed_and_not():
    whole, streamed = replies(os.environ["M3Q_GRANITE"], "What is the capital of France? Answer in one word.", 8)
    assert "Paris" in whole and streamed == whole


def assert_eval_equals_torch(folder, scratch, *flags):
    """For replies, which come through the chat template, and for log-likelihoods."""
    names = f"gsm8k,{tasks.own_task(scratch, 'going_on', count=3)}"
    common = "--data", tasks.gsm8k_folder(scratch / "data", 4), "--num-fewshot", 0, "--max-tokens", 12
    for output, own in (("torch", ()), ("served", flags)):
        report = runs.evaluate(folder, scratch / output, names, *common, "--reference", "none", *own)
    found, expected = (
        {task: [row["resps"] for row in tasks.sample_log(scratch / output, task)] for task in ("gsm8k", "going_on")}
        for output in ("served", "torch")
    )
    assert found["gsm8k"] == expected["gsm8k"]
    numbers = [[float(n) for row in log["going_on"] for (pair,) in row for n in pair] for log in (found, expected)]
    assert numbers[0] == pytest.approx(numbers[1], abs=1e-3)
    return report["checkpoints"][0]["backend"]["backend"]


def test_api_back_end_equals_torch_on_a_data_parallel_server(made, tmp_path):
    flags = "--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "1"
    with served(made("m2", "auto"), *flags) as client:
        assert assert_eval_equals_torch(made("m2", "auto"), tmp_path, "--url", client.base_url) == "api"


@pytest.mark.every_release
def test_vllm_back_end_equals_torch_and_stops_its_server(made, tmp_path, monkeypatch):
    for name, value in engine.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    # 0.33 makes a later stage's input buffer as it warms up, which its CPU runner skips in eager mode.
    stages = "1" if version("vllm").startswith("0.33.") else "2"
    before, arguments = psutil.Process().children(), shlex.join([*CPU_FLAGS, "--pipeline-parallel-size", stages])
    flags = "--backend", "vllm", "--vllm-args", arguments
    assert assert_eval_equals_torch(made("m2", "auto"), tmp_path, *flags) == "vllm"
    sandbox.stop()  # the process that renders chat templates lasts as long as this one
    assert {*psutil.Process().children()} <= {*before}
