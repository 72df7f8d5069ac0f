import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from m3q.data.hub import Dataset, parse_dataset
from m3q.errors import InputError
from m3q.eval.text import text_tokens


class Hub(BaseHTTPRequestHandler):
    """Knows the datasets of `acme`, and refuses all others."""

    def do_GET(self):
        body = json.dumps({"id": "acme/any", "sha": "0" * 40}).encode()
        self.send_response(200 if "/acme/" in self.path else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point_at(port):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point_at


@pytest.fixture
def local_hub(point_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        yield
        server.shutdown()


@pytest.fixture
def silent_hub(point_at):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        point_at(listener.getsockname()[1])
        yield


def fallback(reason):
    return f"Calibration: using the built-in corpus, as the default datasets are out of reach ({reason})."


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        ("a/b", (None, None)),
        ("a/b:en", ("en", None)),
        ("a/b::test", (None, "test")),
        ("a/b:1.0:x", ("1.0", "x")),
    ],
)
def test_dataset_id_names_config_and_split(spec, parts):
    assert parse_dataset(spec) == Dataset("a/b", *parts)
    assert str(parse_dataset(spec)) == spec


def test_offline_falls_back_and_says_why(load, said, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert load().sources == ("built-in corpus",)
    assert fallback("HF_HUB_OFFLINE is set") in said


def test_refusing_hub_falls_back(load, said, local_hub):
    assert load().sources == ("built-in corpus",)
    assert fallback("the hub answered HTTP 403") in said


def test_named_dataset_that_is_refused_is_an_error_not_a_fallback(load, local_hub):
    with pytest.raises(InputError, match=r"other/set:en: no such file or folder, .* HTTP 403"):
        load("other/set:en")


def test_hanging_hub_is_given_up_and_the_process_exits_without_torch(silent_hub):
    script = """
import sys
from m3q.data import hub
hub.PROBE_SECONDS = 0.3
print(*hub.refusals({"acme/a"}).values(), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "the hub did not answer within 0.3 s False\n")


def test_mix_streams_by_weight_and_goes_on_without_failed_sets(load, said, jsonl, local_hub, tmp_path, monkeypatch):
    # `datasets` takes a folder of that name for the dataset, so the real library runs with no download.
    monkeypatch.chdir(tmp_path)
    jsonl([{"input_ids": [7] * 64, "id": 1}] * 500, "acme/a/train.jsonl")
    jsonl([{"input_ids": [9] * 64, "id": 1}] * 500, "acme/a/test.jsonl")
    jsonl([{"input_ids": [9] * 64}] * 9, "acme/b/train.jsonl")
    jsonl([{"input_ids": [8] * 64}] * 9, "acme/b/validation.jsonl")
    jsonl([{"blurb": "words"}], "acme/c/train.jsonl")
    mix = (
        Dataset("acme/a", columns=("input_ids",), weight=3),
        Dataset("acme/b", "validation"),
        Dataset("acme/c"),
        Dataset("acme/c", split="dev"),
        Dataset("gated/d"),
    )
    monkeypatch.setattr("m3q.data.load.DEFAULT_MIX", mix)
    result = load(samples=8)

    assert result.windows[:, 0].tolist() == [7, 7, 8, 7, 7, 7, 8, 7]
    assert result.sources == ("acme/a", "acme/b:validation")
    assert result.counts["rows"] < 100
    assert said[1].startswith("Calibration: going on without acme/c (row 1: none of the fields ('blurb')")
    assert said[2:4] == [
        "Calibration: going on without acme/c::dev (name one of its splits: train).",
        "Calibration: going on without gated/d (the hub answered HTTP 403).",
    ]

    monkeypatch.setattr("m3q.data.load.DEFAULT_MIX", (mix[1], Dataset("gated/d", weight=2)))
    assert set(load(samples=32).sources) == {"acme/b:validation", "built-in corpus"}
    monkeypatch.setattr("m3q.data.hub.records", lambda _: pytest.fail("a run that will be refused fetched data"))
    with pytest.raises(InputError, match=r"Most of the default calibration datasets are out of reach .*HTTP 403"):
        load(samples=128, seq_len=2048)


def test_text_for_evaluation_may_be_a_dataset(jsonl, tokenizer, local_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl([{"input_ids": [9]}], "acme/a/train.jsonl")
    jsonl([{"input_ids": [number] * 2} for number in range(99)], "acme/a/test.jsonl")
    monkeypatch.setattr("m3q.eval.text.locate", parse_dataset)  # or the folder would make this a mistyped path
    assert text_tokens(Path("acme/a::test"), tokenizer, 5) == [0, 0, 1, 1, 2]
    with pytest.raises(InputError, match=r"gated/d: .*HTTP 403"):
        text_tokens(Path("gated/d"), tokenizer, 5)
