"""The Dockerfile without Docker: its install steps as written, and its entry point as PID 1 of Linux
namespaces with a read-only root and a network of their own. No image is built."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import string
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from tests.app.cli.commands import write
from tests.ship.tools import DIGIT, run, site_packages, tool
from tests.support.faulty import FAULTY
from tests.support.server import ROOT, wait_for, write_mar

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")]

HOME = "/home/model-server"
IMAGE_PATHS = ("/opt/venv", "/src", HOME, "/usr/local/bin/entrypoint", "/etc/relight", "/mnt/models")
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
SET_UP = 'ip link set lo up && mount --bind "$TMPDIR" "$TMPDIR"'
READ_ONLY = 'mount --bind -o ro "$HOME" "$HOME" && cd "$HOME" && mount -o remount,bind,ro /'


class Image:
    """The image's own paths are moved under `root`."""

    def __init__(self, root):
        self.root = root
        self.env = {"PATH": os.environ["PATH"]}
        lines = self.moved((ROOT / "Dockerfile").read_text()).replace("\\\n", "").splitlines()
        steps = [line.split(" ", 1) for line in lines if line and not line.startswith("#")]
        last_stage = max(n for n, (verb, _) in enumerate(steps) if verb == "FROM")
        self._build(steps[:last_stage])
        for verb, rest in steps[last_stage:]:
            if verb == "ENV":
                self.env |= self._variables(rest, self.env)
            elif verb == "COPY" and "--from" not in rest:
                source, target = rest.split()[-2:]
                Path(target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / source, target)
                Path(target).write_text(self.moved(Path(target).read_text()))
            elif verb in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
                setattr(self, verb.lower(), json.loads(rest[rest.index("[") :]))

    def moved(self, text):
        for path in IMAGE_PATHS:
            text = text.replace(path, f"{self.root}{path}")
        return text

    def _build(self, steps):
        env, cwd = os.environ | {"PATH": f"{sys.base_prefix}/bin:{os.environ['PATH']}"}, self.root
        for verb, rest in steps:
            if verb in ("ARG", "ENV"):
                env |= self._variables(rest, env) | {"TORCH_INDEX": self.root.as_uri()}
            elif verb == "WORKDIR":
                (cwd := Path(rest)).mkdir()
            elif verb == "COPY":
                *sources, target = rest.split()
                run("cp", "-R", *sources, cwd / target, cwd=ROOT)
            elif verb == "RUN":
                run("sh", "-c", rest, cwd=cwd, env=env)
                if "-m venv" in rest:
                    self._lend_packages()

    def _lend_packages(self):
        """So that pip finds torch and the rest installed, and installs only what has a command."""
        (lent := self.root / "lent").mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.lstrip("_").startswith(("relight", "uvicorn")):
                (lent / entry.name).symlink_to(entry)
        (site_packages(self.root / "opt/venv") / "lent.pth").write_text(str(lent))

    @staticmethod
    def _variables(text, known):
        pairs = (word.split("=", 1) for word in shlex.split(text))
        return {name: string.Template(value).substitute(known) for name, value in pairs}

    def path(self, inside):
        return Path(self.moved(inside))

    @contextlib.contextmanager
    def run(self, *command, env=None, read_only=True):
        with tempfile.TemporaryDirectory(dir="/tmp") as tmp:
            env = self.env | {"TMPDIR": tmp} | {name: self.moved(text) for name, text in (env or {}).items()}
            script = " && ".join([SET_UP, *[READ_ONLY] * read_only, 'exec "$@"'])
            command = [*self.entrypoint, *map(self.moved, command or self.cmd)]
            process = subprocess.Popen(
                [*UNSHARE, "sh", "-c", script, "sh", *command],
                cwd=self.path(HOME),
                env=env,
                stdin=subprocess.DEVNULL,
            )
            try:
                yield Container(self, process, env)
            finally:
                process.kill()
                process.wait()


class Container:
    def __init__(self, image, process, env):
        self.process, self.env, self.tmp = process, env, Path(env["TMPDIR"])
        (self.first,) = wait_for(psutil.Process(process.pid).children, "the first process")
        self.enter = ["nsenter", f"--target={self.first.pid}", "--user", "--net", "--preserve-credentials"]

        def healthy():
            assert process.poll() is None, "the container has ended"
            check = [*self.enter, *image.healthcheck]
            return subprocess.run(check, env=env, capture_output=True).returncode == 0

        wait_for(lambda: self.first.name() == "tini", "the namespaces to be set up")
        wait_for(healthy, "the health check")

    def curl(self, port, path, *args):
        url = f"http://127.0.0.1:{port}{path}"
        return run(*self.enter, "curl", "-sS", "--fail-with-body", url, *args, env=self.env)

    def stop_during_a_request(self):
        """The request is answered, and the container's status is 0."""
        gate = self.tmp / "gate"
        with ThreadPoolExecutor() as pool:
            job = json.dumps({"do": "gate", "gate": str(gate), "n": 1})
            answer = pool.submit(self.curl, 8080, "/predictions/m", "--json", job)
            try:
                wait_for(gate.exists, "the request to begin")
                self.first.send_signal(signal.SIGTERM)
                wait_for(lambda: "0.0.0.0:8080" not in run(*self.enter, "ss", "-ltn"), "the port to close")
            finally:
                gate.unlink(missing_ok=True)
            assert json.loads(answer.result())["n"] == 1
        assert self.process.wait(120) == 0


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    for store in ("model-store", "wf-store"):
        image.path(f"{HOME}/{store}").mkdir()
    write_mar(image.path(f"{HOME}/model-store/m.mar"), FAULTY, config={"isolation": "process"})
    return image


def test_the_dockerfile_and_the_scripts_pass_their_linters():
    run(tool("hadolint"), ROOT / "Dockerfile")
    run(tool("shellcheck"), ROOT / "deploy/docker/entrypoint", *(ROOT / ".ci").iterdir())


def test_by_default_it_serves_torchserves_ports_with_tokens_on_a_read_only_root(image):
    with image.run() as container:
        key = json.loads((container.tmp / "key_file.json").read_text())["management"]["key"]
        assert (
            json.loads(container.curl(8081, "/models", "-H", f"Authorization: Bearer {key}"))["models"] == []
        )
        listening = run(*container.enter, "ss", "-ltn")
        assert all(f":{port} " in listening for port in (8080, 8081, 8082, 7070, 7071))
        container.first.send_signal(signal.SIGTERM)
        assert container.process.wait(120) == 0
        assert list(container.tmp.glob("logs/config/*-shutdown.cfg"))


def test_a_compose_files_torchserve_start_keeps_running_and_drains_on_sigterm(image):
    flags = ["--ts-config", f"{HOME}/config.properties", "--disable-token-auth", "--models", "m.mar"]
    with image.run("torchserve", "--start", *flags) as container:
        container.stop_during_a_request()


def test_a_script_that_starts_a_detached_server_goes_on_and_the_container_stays(image):
    register = "curl -fsS -X POST '127.0.0.1:8081/models?url=m.mar&initial_workers=1'"
    script = f'torchserve --start --ncs --dt --enable-model-api && {register} && touch "$TMPDIR/done"'
    with image.run("sh", "-c", script, read_only=False) as container:
        wait_for((container.tmp / "done").exists, "the script to end")
        container.stop_during_a_request()


def test_the_container_fails_when_its_detached_server_dies(image):
    with image.run('torchserve --start --ncs --dt; touch "$TMPDIR/done"') as container:
        wait_for((container.tmp / "done").exists, "the script to end")
        processes = container.first.children(recursive=True)
        next(each for each in processes if "app.supervision" in each.cmdline()).kill()
        assert container.process.wait(120) == 1


def test_weights_baked_into_the_cache_are_found_on_a_read_only_root(image):
    files = {"torch/hub/checkpoints/w.pth": "weights", "huggingface/hub/models--a--b/refs/main": "old"}
    write(image.path(f"{HOME}/.cache"), files)
    script = """
        cd "$XDG_CACHE_HOME" && cp torch/hub/checkpoints/w.pth "$TMPDIR/read" && touch torch/hub/new &&
        echo new > huggingface/hub/models--a--b/refs/main && cd && torchserve --start --ncs --dt
    """
    with image.run(script) as container:
        assert (container.tmp / "read").read_text() == "weights"


def run_pod(image, spec):
    return image.run(*spec["args"], env={entry["name"]: entry["value"] for entry in spec["env"]})


def pass_probes(container, spec):
    named = {port.get("name"): port["containerPort"] for port in spec["ports"]}
    for probe in (value["httpGet"] for key, value in spec.items() if key.endswith("Probe")):
        container.curl(named.get(probe["port"], probe["port"]), probe["path"])


def test_the_kubernetes_pod_passes_its_probes_and_exports_what_the_autoscaler_reads(image):
    folder = ROOT / "deploy/kubernetes"
    pod = yaml.safe_load((folder / "deployment.yaml").read_text())["spec"]["template"]
    metric = yaml.safe_load((folder / "autoscaler.yaml").read_text())["spec"]["metrics"][0]["pods"]["metric"]
    (spec,) = pod["spec"]["containers"]
    shutil.copytree(folder, image.path("/etc/relight"))
    with run_pod(image, spec) as container:
        pass_probes(container, spec)
        assert json.loads(container.curl(8080, "/predictions/digits", "-T", DIGIT))["digit"] == 7
        port = pod["metadata"]["annotations"]["prometheus.io/port"]
        assert f"\n{metric['name']}{{" in container.curl(port, "/metrics")
        container.first.send_signal(signal.SIGTERM)
        assert container.process.wait(120) == 0


def test_the_kserve_runtime_serves_a_torchserve_layout_without_the_wrapper(image):
    (spec,) = yaml.safe_load((ROOT / "deploy/kserve/runtime.yaml").read_text())["spec"]["containers"]
    for folder in ("config", "model-store"):
        image.path(f"/mnt/models/{folder}").mkdir(parents=True)
    doubles = "def handle(data, context):\n    return data and [row['data'] * 2 for row in data]"
    write_mar(image.path("/mnt/models/model-store/m.mar"), doubles)
    model = {"defaultVersion": True, "marName": "m.mar", "minWorkers": 1, "maxWorkers": 1}
    snapshot = {"name": "startup.cfg", "modelCount": 1, "models": {"m": {"1.0": model}}}
    image.path("/mnt/models/config/config.properties").write_text(
        "inference_address=http://0.0.0.0:8085\nmanagement_address=http://0.0.0.0:8085\n"
        f"enable_envvars_config=true\nmodel_snapshot={json.dumps(snapshot)}\n"
    )
    with run_pod(image, spec) as container:
        pass_probes(container, spec)
        answer = container.curl(8080, "/v1/models/m:predict", "--json", '{"instances": [{"data": 2}]}')
        assert json.loads(answer) == {"predictions": [4]}
        container.curl(8080, "/v2/models/m/ready")
