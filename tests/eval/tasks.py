"""Small tasks for the tiny models, and a scripted server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests import tiny

THINKING = tiny.CHAT_TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def gsm8k_folder(folder, count=6, gold=None):
    for split, first in (("train", 100), ("test", 0)):
        sums = [(n, gold or 2 * n + 9) for n in range(first, first + (count if split == "test" else 8))]
        rows = [
            {"question": f"What is {n} + {n + 9}{'?' * (1 + n % 4)}", "answer": f"#### {total}"} for n, total in sums
        ]
        write_rows(folder / f"gsm8k-{split}.jsonl", rows)
    return folder


def own_task(folder, name, count=12, **settings):
    """The path of a task file. Its rows are snippets of the training text, each with three ways to go on."""
    text = tiny.TRAINING_TEXT
    snippets = [(text[at : at + 30 + at % 37], at + 30 + at % 37) for at in range(3000, 3000 + 211 * count, 211)]
    rows = [{"text": start, "options": [text[end : end + 4], "self", "e", " "]} for start, end in snippets]
    write_rows(folder / f"{name}.jsonl", rows)
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder / "arrow")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "options",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / f"{name}.yaml").write_text(json.dumps({k: v for k, v in (config | settings).items() if v is not None}))
    return folder / f"{name}.yaml"


def sample_log(output, task, role="candidate"):
    return [json.loads(line) for line in (output / "m3q-samples" / role / f"samples_{task}.jsonl").open()]


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"text": text, "finish_reason": finish_reason}]}


@contextmanager
def server(respond):
    """Yields its address and the requests so far. `respond(body)` gives a status and a JSON value."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": "the-model"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(body | {"path": self.path, "authorization": self.headers["Authorization"]})
            self.send(*respond(seen[-1]))

        def send(self, status, value):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}/v1", seen
        finally:
            listening.shutdown()
