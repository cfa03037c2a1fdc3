"""Any two features work together, or are refused together by name.

kinds.py, protocols.py and features.py say what there is, and refusals.py what does not go together.
rows.py makes the rows from those.
"""

import contextlib
import re

import pytest
from tritonclient.utils import InferenceServerException

from tests.app.api.grpc.support import GrpcServer
from tests.app.cli.commands import RELIGHT
from tests.pairs.models import HANDLERS, HubModel, NotServed, Originals, OwnModel, VllmArchive
from tests.pairs.rows import REFUSED_BY_REQUEST, REFUSED_ROWS, ROWS, pairs_in
from tests.pairs.trial import Trial
from tests.support import engine


def server_for(row):
    """Rows share a server if this is the same for them."""
    return row.kind.hub, [feature.name for feature in row.features if feature.server]


def cases(rows):
    in_order = sorted(rows, key=server_for)
    return [pytest.param(row, id=row.name, marks=[pytest.mark.slow] * row.slow) for row in in_order]


@pytest.mark.parametrize("row", cases(REFUSED_ROWS))
def test_refused_by_both_names(row, trial):
    if REFUSED_BY_REQUEST & pairs_in(row.parts):
        trial.register()
        errors = AssertionError, InferenceServerException
        with pytest.raises(errors, match=r"gave 400|INVALID_ARGUMENT") as refusal:
            trial.ask()
    else:
        with pytest.raises(NotServed) as refusal:
            trial.register()
    for name in REFUSED_ROWS[row]:
        assert re.search(name, str(refusal.value))


@pytest.mark.parametrize("row", cases(ROWS))
def test_works(row, trial):
    trial.register()
    for feature in row.features:
        feature.prove(trial)
    trial.ask()
    asked_for = {"ConnectionError" if row.kind.is_engine else "AskedToFail"} if trial.has_failed else set()
    for version in trial.model.versions:
        assert {each["type"] for each in trial.describe(version)["failures"]} <= asked_for


class Servers:
    """Runs one at a time."""

    def __init__(self, originals):
        self._originals = originals
        self._key = self._server = None
        self._models = {}

    def model_for(self, row):
        if server_for(row) != self._key:
            self.close()
            self._start(row)
        return self._models[row]

    def close(self):
        if self._server:
            self._server.close()
        self._key = self._server = None

    def _start(self, first):
        settings = {key: value for feature in first.features for key, value in feature.server.items()}
        self._server = server = GrpcServer({"default_workers_per_model": 1, **settings})
        server.env["PATH"] = engine.install_as("vllm", server.root / "bin", HANDLERS / "vllm_archive.py")
        server.state.mkdir()
        (server.state / "engines").symlink_to(self._originals.engines)
        if "processes" in settings:
            server.command = [RELIGHT, "serve", "--port", str(server.port)]
        server.settings["models"] = [{"handler": HANDLERS / name} for name in ("reverse.py", "relay.py")]
        for row in (row for row in [*ROWS, *REFUSED_ROWS] if server_for(row) == server_for(first)):
            archive = VllmArchive if row.kind.is_engine else OwnModel
            model = HubModel(row, server, self._originals) if row.kind.hub else archive(row, server)
            for version in model.versions:
                model.write(version, 0)
            server.settings["models"] += model.declarations()
            self._models[row] = model
        server.start()
        self._key = server_for(first)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        originals = Originals(tmp_path_factory.mktemp("originals"), stack)
        yield stack.enter_context(contextlib.closing(Servers(originals)))


@pytest.fixture
def trial(row, servers):
    trial = Trial(servers.model_for(row))
    logged = len(trial.server.log)
    yield trial
    print(trial.server.log[logged:][-8000:])
    trial.unregister()
