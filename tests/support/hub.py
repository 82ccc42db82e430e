"""A hub on loopback that serves one folder as a model, and records which files were fetched."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

NAME, COMMIT = "some/model", "c0ffee" * 6 + "c0de"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.fetched = folder, []
        self.stated_commit = COMMIT
        self.send_weights = lambda write, content: write(content)

    @property
    def fetched_weights(self):
        return sorted(name for name in self.fetched if name.endswith(".safetensors"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], sorted(self.server.folder.iterdir())
        name, write = unquote(path.rpartition("/")[2]), self.wfile.write
        if "/resolve/" in path:
            content = (self.server.folder / name).read_bytes()
        elif "/tree/" in path and name != COMMIT:
            return self.send_error(404)
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT}
                for file in files
            ]
            content = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": file.name} for file in files]
            commit = COMMIT if name == COMMIT else self.server.stated_commit
            content = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        if part := self.headers.get("Range"):
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            content, name = content[first : last + 1], f"part of {name} only"
        self.send_response(206 if part else 200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.server.fetched.append(name)
            is_weights = name.endswith(".safetensors")
            self.server.send_weights(write, content) if is_weights else write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(folder, cache, monkeypatch):
    with Hub(folder) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 1024,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
