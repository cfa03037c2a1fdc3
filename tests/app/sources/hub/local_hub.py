"""A hub on the loopback address, and a client of it that runs in a process of its own."""

import contextlib
import hashlib
import json
import logging
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        self.xet_store = f"local://{home / 'xet-store'}"
        self.commits = {}  # Each commit's files.
        self.heads = {}  # Each repository's main branch.
        self.tags = {}  # Each repository's pipeline_tag.
        self.errors = {}  # For a repository or one of its files, a status and an error code.
        self.stalling = {"org/stalls"}  # It never answers about these.
        self.xet_hashes = {}
        self.fetched = []
        self.asked, self.ended = threading.Event(), threading.Event()

    def publish(self, name, files):
        files = {
            path: data if isinstance(data, bytes) else json.dumps(data).encode()
            for path, data in files.items()
        }
        commit = self.heads[name] = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if any(name in self.path for name in hub.stalling):
            hub.asked.set()
            hub.ended.wait()
        if self.path == "/xet-token":
            token = {"X-Xet-Access-Token": "token", "X-Xet-Token-Expiration": int(time.time()) + 3600}
            return self._send(200, token | {"X-Xet-Cas-Url": hub.xet_store})
        found = re.fullmatch(r"(?:/api/models)?/(\w+/[\w-]+)(?:/(\w+)/(\w+)/?([^?]*))?(?:\?.*)?", self.path)
        name, kind, revision, path = found.groups() if found else [None] * 4
        commit = hub.heads.get(name) if revision in (None, "main") else revision
        error = hub.errors.get(name) or hub.errors.get((name, path))
        if error or commit not in hub.commits:
            status, code = error or (404, "RepoNotFound")
            return self._send(status, {"X-Error-Code": code})
        files = hub.commits[commit]
        if kind == "resolve":
            return self._send_file(commit, path, files[path])
        listing = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
        document = {"id": name, "sha": commit, "siblings": listing, "pipeline_tag": hub.tags.get(name)}
        if kind == "tree":
            document = [
                {"type": "file", "path": path, "size": len(files[path]), "oid": "0"} for path in files
            ]
        return self._send(200, {}, json.dumps(document).encode())

    do_HEAD = do_GET

    def _send_file(self, commit, path, data):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if xet_hash := self.server.xet_hashes.get(data):
            headers |= {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": f"{self.server.url}/xet-token"}
        if self.command == "GET":
            self.server.fetched.append(path)
        self._send(200, headers, data)

    def _send(self, status, headers, body=b""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


# The rest runs in the client's process, since the library reads its settings when it is imported.


def point_at(env):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ.update(env)


def download(repository, **settings):
    from app.config.settings import Settings
    from app.sources import progress
    from app.sources.hub.download import Download
    from app.sources.hub.files import is_adapter
    from app.sources.hub.tasks import detect_task
    from workers.errors import ServingError
    from workers.hub.options import HubOptions

    class Kept(list):
        def remove(self, transfer):
            pass

    progress.transfers = transfers = Kept()
    warnings = []
    logging.getLogger("relight.registry").filters = [lambda record: warnings.append(record.getMessage())]
    try:
        folder, tag = Download(repository, HubOptions(), Settings(**settings)).run(lambda: None)
        task = None if is_adapter(folder) else detect_task(f"hf:{repository}", folder, tag)
    except ServingError as error:
        return SimpleNamespace(commit=None, error=error.message)
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    counted = [(each.done, each.total) for each in transfers]
    return SimpleNamespace(
        commit=folder.name, error="", task=task, files=files, warnings=warnings, counted=counted
    )


def download_as_another_program(repository, names, listing):
    import huggingface_hub

    if listing:
        huggingface_hub.snapshot_download(repository, allow_patterns=names)
    for name in names:
        huggingface_hub.hf_hub_download(repository, name)


def store_with_xet(store, data):
    import hf_xet

    with hf_xet.XetSession().new_upload_commit(endpoint=store) as commit:
        upload = commit.start_upload_bytes(data)
    return upload.result().xet_info.hash
