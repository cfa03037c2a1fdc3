"""AWS's toolkit, started as its containers start it.

It searches every process for the server and listens on 0.0.0.0, so it gets namespaces of its own.
"""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.app.cli.commands import write
from tests.ship.tools import run, running, uv
from tests.support.server import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")]

# It imports pkg_resources, which later setuptools lack. NumPy and SciPy are left to this environment.
PACKAGES = ["sagemaker-pytorch-inference==2.0.25", "retrying", "setuptools<81"]
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
FILES = {
    "entry.py": """
        from sagemaker_pytorch_serving_container import serving, torchserve

        torchserve.TS_CONFIG_FILE = "sagemaker-ts.properties"  # In place of /etc.
        serving.main()
    """,
    "ml/model/factor.txt": "3",
    "ml/model/code/inference.py": """
        import json, os, torch

        def model_fn(model_dir):
            factor = float(open(os.path.join(model_dir, "factor.txt")).read())
            return lambda numbers: torch.tensor(numbers) * factor

        def input_fn(body, content_type):
            return json.loads(body)

        def predict_fn(numbers, model):
            return model(numbers)
    """,
}


def test_the_pytorch_toolkit_serves_a_single_model_and_stops_it(tmp_path):
    write(tmp_path, FILES)
    install = ["pip", "install", "--python", sys.executable, "--target", tmp_path / "toolkit"]
    uv(*install, "--no-deps", *PACKAGES)
    uv(*install, "boto3")
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": tmp_path / "toolkit",
        "SAGEMAKER_BASE_DIR": tmp_path / "ml",
        "SAGEMAKER_TS_BATCH_SIZE": "4",
        **dict.fromkeys(["HOME", "TMPDIR"], tmp_path),
    }
    start = ["sh", "-c", 'ip link set lo up && exec tini -- "$@"', "sh", sys.executable, "entry.py"]
    with running(*UNSHARE, *start, cwd=tmp_path, env=env) as container:
        (first,) = wait_for(psutil.Process(container.pid).children, "the first process")
        wait_for(lambda: first.name() == "tini", "the namespaces to be set up")
        enter = ["nsenter", f"--target={first.pid}", "--user", "--net", "--preserve-credentials"]

        def curl(path, *args):
            retry = ["--retry", "60", "--retry-delay", "1", "--retry-connrefused", "--noproxy", "*"]
            return json.loads(run(*enter, "curl", "-sS", *retry, f"127.0.0.1:8080{path}", *args))

        assert curl("/ping") == {"status": "Healthy"}
        assert curl("/invocations", "--json", "[1, 2]") == [3, 6]
        assert curl("/models/model")[0]["batchSize"] == 4
        first.send_signal(signal.SIGTERM)
        assert container.wait(60) == 0
    assert list(tmp_path.glob("logs/config/*-shutdown.cfg"))
