"""A model hub on loopback, for the real hub client. It can refuse, throttle and cut connections."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.token = {}, None, None
        self.sent, self.requests = Counter(), 0  # bytes by file
        self.mishap = lambda name, start: None  # may answer "cut", or a status

    def publish(self, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.main = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[self.main] = files
        return self.main

    @property
    def shard_bytes_sent(self):
        return sum(count for name, count in self.sent.items() if name.endswith(".safetensors"))

    def handle_error(self, *_):
        pass  # clients hang up


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        if found := re.fullmatch(f"/api/models/{REPO}(?:/revision/([^/]+))?", path):
            commit = hub.main if found[1] in (None, "main") else found[1]
            if commit not in hub.commits:
                return self.refuse(404, "RevisionNotFound")
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self.reply(200, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())
        if found := re.fullmatch(f"/api/models/{REPO}/tree/(\\w+)/?", path):
            files = hub.commits[found[1]].items()
            listed = [{"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for n, c in files]
            return self.reply(200, json.dumps(listed).encode())
        if not (found := re.fullmatch(f"/{REPO}/resolve/(\\w+)/(.+)", path)):
            return self.refuse(404, "RepoNotFound")
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.refuse(401, "GatedRepo")
        if found[2] not in hub.commits[found[1]]:
            return self.refuse(404, "EntryNotFound")
        return self.send_file(*found.groups())

    do_HEAD = do_GET

    def send_file(self, commit, name):
        content = self.server.commits[commit][name]
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": commit}
        start, asked = 0, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked:
            start, end = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            headers["Content-Range"], content = f"bytes {start}-{end - 1}/{len(content)}", content[start:end]
        mishap = self.command == "GET" and self.server.mishap(name, start)
        if mishap and mishap != "cut":
            return self.reply(mishap, b"")
        sent = len(content) // 2 if mishap else len(content)
        self.server.sent[name] += sent * (self.command == "GET")
        self.close_connection = bool(mishap)
        return self.reply(206 if asked else 200, content, headers, sent)

    def refuse(self, status, code):
        self.reply(status, b"{}", {"X-Error-Code": code})

    def reply(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body[:sent] if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(home, patch):
    """This process, and those that it starts, use the hub and keep their downloads in `home`."""
    from huggingface_hub import constants

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        for name in ("HF_TOKEN", "HF_HUB_CACHE"):
            patch.delenv(name, raising=False)
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in (variables | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}).items():
            patch.setenv(name, str(value))
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, name, value)
        yield hub
        hub.shutdown()
