"""A real `uvicorn app.main:app` with folders of its own, and archives to feed it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import zipfile
from pathlib import Path

import httpx
import psutil
import tomli_w

from tests.conformance import harness
from tests.conformance.harness import OneShotTransport, wait_for

ROOT = Path(__file__).parents[2]
KEY = "key-for-tests"
TIMEOUT_S = 120

ECHO = """
    def handle(data, context):
        return data and [row["body"] for row in data]
"""


def free_port():
    return harness.free_ports(1)[0]


def at_noon():
    """The environment for a time zone where it is noon, since the log files roll over at midnight."""
    return {"TZ": f"NOON{time.gmtime().tm_hour - 12:+}"}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_mar(path, files, handler="handler.py", *, name=None, version="1.0", config=None, **manifest_fields):
    """`files` is handler source, or {path: text or bytes}. `config` (a dict or text) is model-config.yaml."""
    path = Path(path)
    files = {"handler.py": files} if isinstance(files, str) else dict(files)
    model = {"modelName": name or path.stem, "modelVersion": version, "handler": handler, **manifest_fields}
    if config is not None:
        files["model-config.yaml"] = config if isinstance(config, str) else json.dumps(config)
        model["configFile"] = "model-config.yaml"
    files["MAR-INF/MANIFEST.json"] = json.dumps({"runtime": "python", "model": model})
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            archive.writestr(member, textwrap.dedent(content) if isinstance(content, str) else content)
    return path


class Server:
    """`settings` go into its TOML file, where None drops one of our defaults. Fill `store` before entering.

    `client` has no key, and `admin` has the management key.
    """

    def __init__(self, settings=None, *, env=None, args=(), app="app.main:app"):
        self.port = free_port()
        # Not pytest's tmp_path: Unix socket paths are limited to about 100 bytes.
        self.root = Path(tempfile.mkdtemp(prefix="rl")).resolve()
        self.home, self.store, self.tmp, self.state = (
            self.root / name for name in ("home", "store", "tmp", "state")
        )
        for folder in (self.home, self.store, self.tmp):
            folder.mkdir()
        self.settings = {
            "model_store": self.store,
            "state_dir": self.state,
            "management_key": KEY,
            "engine_cache_size": 0,  # A conversion keeps a core busy, so only the engines' tests have any.
            **(settings or {}),
        }
        self.env = dict(env or {})
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [sys.executable, "-m", "uvicorn", app, "--port", str(self.port), *args]
        self.client = self._client({})
        self.admin = self._client({"Authorization": f"Bearer {KEY}"})
        self.process = None
        self._lines = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind, *_):
        self.close()
        if kind is not None:
            print(self.log[-20_000:])

    @property
    def log(self):
        return b"".join(self._lines).decode(errors="replace")

    def start(self):
        """Return once it answers and has listed its start-up models, which may still be loading."""
        config = self.root / "config.toml"
        settings = {key: value for key, value in self.settings.items() if value is not None}
        config.write_text(tomli_w.dumps(json.loads(json.dumps(settings, default=os.fspath))))
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("RELIGHT_", "TS_"))
        }
        ours = {"RELIGHT_CONFIG": config, "TMPDIR": self.tmp, "TEMP": self.tmp, "XDG_STATE_HOME": self.state}
        self.process = subprocess.Popen(
            self.command,
            cwd=self.home,
            env={**inherited, **ours, **{key: str(value) for key, value in self.env.items()}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, args=[self.process.stdout], daemon=True)
        self._reader.start()
        wait_for(self._has_started, "the server to start")

    def server_processes(self):
        """Under a supervisor, the processes that answer requests."""
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

    def stop(self, signum=signal.SIGTERM):
        """Return its exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.send_signal(signum)
        try:
            return process.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            self._reader.join(2)

    def close(self):
        try:
            self.stop()
        finally:
            self.client.close()
            self.admin.close()
            shutil.rmtree(self.root, ignore_errors=True)

    def register(self, url, **params):
        return self.admin.post("/models", params={"url": url, **params})

    def deploy(self, name, source, params=None, **options):
        """Archive `source` as `write_mar` does, and serve it with one worker."""
        file = f"{name}-{options['version']}.mar" if "version" in options else f"{name}.mar"
        write_mar(self.store / file, source, name=name, **options)
        response = self.register(file, **{"initial_workers": 1, **(params or {})})
        assert response.status_code == 200, f"{response.text}\n{self.log[-4000:]}"

    def predict(self, model, **request):
        return self.client.post(f"/predictions/{model}", **request)

    def describe(self, model):
        response = self.admin.get(f"/models/{model}")
        assert response.status_code == 200, response.text
        return response.json()[0]

    def wait_ready(self, model, workers=1):
        """Wait until the model has just that many workers, all ready, and return its description."""

        def ready():
            response = self.admin.get(f"/models/{model}")
            found = response.json()[0] if response.status_code == 200 else None
            return (
                found and [worker["status"] for worker in found["workers"]] == ["READY"] * workers and found
            )

        return wait_for(ready, f"{workers} ready worker(s) of {model}")

    def wait_log(self, text, count=1):
        wait_for(lambda: self.log.count(text) >= count, f"{text!r} in the log")

    def _client(self, headers):
        return httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=TIMEOUT_S,
            trust_env=False,
            transport=OneShotTransport(verify=False),
        )

    def _read_log(self, pipe):
        with pipe:
            for line in pipe:
                self._lines.append(line)

    def _has_started(self):
        if self.process.poll() is not None:
            self._reader.join(5)
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log}")
        try:
            return "being opened" not in self.client.get("/readyz").text
        except httpx.TransportError:
            return False
