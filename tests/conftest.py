import gc
import os
import signal
import sys

import hypothesis
import pytest

import workers  # noqa: F401  It switches telemetry off, before a test's module imports ONNX Runtime.

pytest.register_assert_rewrite(
    "tests.support", "tests.conformance.harness", "tests.app.workflows.support", "tests.pairs"
)

from tests.support.faulty import Model  # noqa: E402
from tests.support.server import Server  # noqa: E402
from workers.runners.load_lock import load_lock  # noqa: E402

pytest_plugins = ["tests.support.quick"]

# These take minutes, though none of their tests has a `timeout` that says so.
LONG_FILES = ("test_pairs.py", "test_parsers.py")

# Tests run side by side on few cores, where torch's idle threads would spin on a core that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Under nohup or in the background, servers would inherit an ignored signal. They inherit no handler.
for signum in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(signum) is signal.SIG_IGN:
        signal.signal(signum, lambda *_: None)

# The same examples on every run, and no verdict that depends on how busy the machine is.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million lasting objects, which every later collection would look through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no core sits idle at the end of a run."""
    items.sort(
        key=lambda item: (item.path.name not in LONG_FILES, item.get_closest_marker("timeout") is None)
    )


def pytest_runtest_teardown():
    """A handler that loads in the test's own process leaves its model file imported, and gradients off.

    One that is stopped while it loads also keeps every later model out of this process's threads.
    """
    load_lock.hung = False
    sys.modules.pop("model", None)
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(True)


@pytest.fixture(scope="module")
def server():
    """A server with no models, shared by a module's tests."""
    with Server() as running:
        yield running


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the log of a shared server with the test that failed on it."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Server):
                report.sections.append(("server log", value.log[-8000:]))
    return report


@pytest.fixture(params=["thread", "process"])
def isolation(request):
    return request.param


@pytest.fixture
def deploy(server):
    """Makes `tests.support.faulty.Model`s on the shared server, and removes them after the test."""
    models = []

    def deploy(*args, **config):
        models.append(Model(server, *args, **config))
        return models[-1]

    yield deploy
    for model in models:
        server.admin.delete(f"/models/{model.name}")


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"
