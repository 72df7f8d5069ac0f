"""`m3q serve`, as a process, and the `openai` client."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.vllm import engine

CPU_FLAGS = [
    *("--dtype", "float32", "--enforce-eager", '-cc.custom_ops=["none"]'),
    *("--max-model-len", "256", "--max-num-seqs", "2", "--max-num-batched-tokens", "256"),
    *("--kv-cache-memory-bytes", str(2**26), "--served-model-name", "model"),
]


@contextmanager
def served(folder):
    import openai

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "m3q", "serve", folder, "--", "--port", str(port), *CPU_FLAGS]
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


@pytest.mark.skipif("M3Q_GRANITE" not in os.environ, reason="set M3Q_GRANITE to the output of `make demo`")
def test_real_granite_answers_a_chat_request_streamed_and_not():
    whole, streamed = replies(os.environ["M3Q_GRANITE"], "What is the capital of France? Answer in one word.", 8)
    assert "Paris" in whole and streamed == whole
