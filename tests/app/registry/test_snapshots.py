"""What was registered survives a restart, in both formats."""

import contextlib
import json
import os
import shutil
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from app.config.settings import ModelSettings, Settings, WorkflowSettings
from app.config.split import Split
from app.config.torchserve.load import load_properties
from app.deployment import Deployment
from app.registry.registry import Registry
from app.registry.saved import Configured, Saved
from app.registry.snapshots import KEPT, JsonFormat, Snapshots, TorchServeFormat
from app.service.access import Access, Keys
from app.workflows.registry import Workflows
from tests.app.workflows.support import write_war
from tests.conformance import harness
from tests.support.server import Server, wait_for, write_mar
from workers.manager import PoolManager
from workers.spec import ManagerOptions

REAL_SNAPSHOT = Path(__file__).parents[1] / "config/fixtures/20261225072607844-shutdown.cfg"
RELEASED = Path(__file__).with_name("fixtures")  # What the first release wrote, and in folders, later ones.
VERSION = "def handle(data, context): return [context.manifest['model']['modelVersion']]"


def names(client):
    return {model["modelName"] for model in client.get("/models").json()["models"]}


def test_the_apis_models_come_back_as_they_were_and_the_configuration_wins():
    server = Server({"load_models": ["configured.mar"], "default_workers_per_model": 1})
    write_mar(server.store / "configured.mar", VERSION)
    with server:
        for version in "1.0", "2.0":
            server.deploy("m", VERSION, {"batch_size": 3}, version=version)
        for name in "gone", "taken_over", "unmounted":
            server.deploy(name, VERSION, {"batch_size": 3, "initial_workers": 0})
        server.admin.put("/models/m/2.0/set-default").raise_for_status()
        server.admin.put("/models/m/1.0", params={"min_worker": 0}).raise_for_status()
        server.admin.delete("/models/gone").raise_for_status()
        server.stop()

        server.settings["load_models"] = ["taken_over.mar"]
        (server.store / "unmounted.mar").rename(server.root / "unmounted.mar")
        damaged = server.state / "snapshots/9000000000.json"
        damaged.write_text('{"format": 1, "models": [{"na')
        server.start()
        assert f"damaged snapshot {damaged}" in server.log
        assert names(server.admin) == {"m", "taken_over"}
        assert server.describe("taken_over")["batchSize"] == 1
        assert (server.wait_ready("m")["batchSize"], server.predict("m").text) == (3, "2.0")
        assert server.describe("m/1.0")["minWorkers"] == 0
        server.stop()

        (server.root / "unmounted.mar").rename(server.store / "unmounted.mar")
        server.start()
        assert names(server.admin) == {"m", "taken_over", "unmounted"}


def register_until_killed(client, kill, enough):
    """Kill the server amid a stream of registrations, and return those that it had acknowledged."""
    acknowledged = set()
    killer = threading.Thread(target=lambda: (wait_for(lambda: len(acknowledged) >= enough), kill()))
    killer.start()
    with pytest.raises(httpx.TransportError):
        for name in map("m{}".format, range(10**6)):
            params = {"url": "m.mar", "model_name": name, "initial_workers": 0}
            client.post("/models", params=params).raise_for_status()
            acknowledged.add(name)
    killer.join()
    return acknowledged


def test_sigkill_loses_no_acknowledged_registration():
    with Server({"load_models": []}) as server:
        write_mar(server.store / "m.mar", VERSION)
        acknowledged = register_until_killed(server.admin, server.process.kill, enough=2 * KEPT)
        server.stop()
        server.start()
        assert acknowledged <= names(server.admin) and "damaged" not in server.log
        wait_for(lambda: len(list(server.state.glob("snapshots/*.json"))) == KEPT, "old snapshots to go")


def test_sigkill_loses_nothing_under_the_torchserve_command_either():
    with harness.Server(snapshots=True, args=["--models", "late.mar"]) as server:
        write_mar(server.store / "m.mar", VERSION)
        pid = server.process.pid
        acknowledged = register_until_killed(
            server.management, lambda: os.kill(pid, signal.SIGKILL), enough=5
        )
        server.stop()
        write_mar(server.store / "late.mar", VERSION)
        server.start(ts_config=False)
        assert acknowledged | {"late"} <= names(server.management) and "damaged" not in server.log


def test_a_snapshot_that_torchserve_wrote_is_served():
    server = harness.Server(snapshots=True)
    write_mar(server.store / "m1.mar", VERSION, name="m")
    write_mar(server.store / "m-2.0.mar", VERSION, name="m", version="2.0")
    (server.home / "logs/config").mkdir(parents=True)
    snapshot = Path(shutil.copy(REAL_SNAPSHOT, server.home / "logs/config"))
    local = {**server.properties, "workflow_store": server.store}
    with snapshot.open("a") as file:
        file.writelines(f"{key}={value}\n" for key, value in local.items())
    try:
        server.start(ts_config=False)
        restored = server.wait_ready("m")
        assert (restored["batchSize"], restored["jobQueueStatus"]["remainingCapacity"]) == (4, 7)
        assert (server.predict("m").text, server.describe("m/1.0")["workers"]) == ("2.0", [])
        server.stop()
        assert load_properties(restore=True, environ={}, cwd=server.home).restored_from.stem.endswith(
            "shutdown"
        )
    finally:
        server.close()


def write_archives(store):
    for version in "1.0", "2.0":
        write_mar(store / f"m-{version}.mar", VERSION, name="m", version=version)
    write_war(store / "flow.war", "dag: {first: [last]}")


def assert_as_released(server, management):
    restored = server.wait_ready("m")
    assert (restored["batchSize"], restored["maxWorkers"], server.predict("m").text) == (3, 2, "2.0")
    assert server.describe("m/1.0")["workers"] == [] and names(management) == {"m", "renamed"}
    assert management.get("/workflows/flow").status_code == 200


def test_the_first_releases_own_snapshot_is_served():
    server = Server({"load_models": []})
    write_archives(server.store)
    (server.state / "snapshots").mkdir(parents=True)
    shutil.copy(RELEASED / "0000000006.json", server.state / "snapshots")
    with server:
        assert_as_released(server, server.admin)


def test_the_first_releases_snapshot_in_torchserves_format_is_served():
    with contextlib.closing(harness.Server(snapshots=True)) as server:
        write_archives(server.store)
        (server.home / "logs/config").mkdir(parents=True)
        snapshot = shutil.copy(RELEASED / "20261225194624431-shutdown.cfg", server.home / "logs/config")
        with open(snapshot, "a") as file:
            file.writelines(f"{key}={value}\n" for key, value in server.properties.items())
        server.start(ts_config=False)
        assert_as_released(server, server.management)


def test_a_rollback_of_a_configured_model_outlives_a_kill_but_not_a_change_of_configuration():
    models = [{"url": "m-1.0.mar"}, {"url": "m-2.0.mar", "default_version": True}]
    server = Server({"models": models})
    write_archives(server.store)
    with server:
        assert server.predict("m").text == "2.0"
        server.admin.put("/models/m/1.0/set-default").raise_for_status()
        server.stop(signal.SIGKILL)
        server.start()
        assert server.predict("m").text == "1.0"
        server.stop()
        write_mar(server.store / "m-3.0.mar", VERSION, name="m", version="3.0")
        models[1]["url"] = "m-3.0.mar"
        server.start()
        assert server.predict("m").text == "3.0" and "1.0 is no longer its default" in server.log


def test_a_rollback_outlives_a_start_that_names_the_same_properties():
    server = harness.Server({"load_models": "m-2.0.mar,m-1.0.mar"}, snapshots=True)
    write_archives(server.store)
    with server:
        assert server.predict("m").text == "2.0"
        server.management.put("/models/m/1.0/set-default").raise_for_status()
        server.stop()
        server.start()
        assert server.predict("m").text == "1.0"


def test_a_missing_model_fails_the_health_check_only_while_somebody_asks_for_it():
    server = harness.Server(snapshots=True, args=["--models", "old.mar"])
    for name in "old", "new", "registered":
        write_mar(server.store / f"{name}.mar", VERSION)
    with server:
        server.register("registered.mar").raise_for_status()
        server.stop()
        (server.store / "old.mar").unlink()
        server.args[1] = "new.mar"
        server.start(ts_config=False)
        assert server.predict("new").is_success and server.inference.get("/ping").is_success
        assert "Skipping the snapshot's model old" in server.log
        server.stop()
        (server.store / "registered.mar").unlink()
        server.start(ts_config=False)
        assert server.predict("new").is_success and server.inference.get("/ping").status_code == 500
        assert list(server.management.get("/models").json()["startupErrors"]) == ["registered"]


def test_a_snapshot_that_cannot_be_written_is_a_warning_until_it_is():
    with Server({"load_models": []}) as server:
        server.state.mkdir(exist_ok=True)
        (blocker := server.state / "snapshots").write_text("")
        server.deploy("m", VERSION)
        assert "Cannot write a snapshot" in server.admin.get("/models").json()["warnings"][0]
        assert "Cannot write a snapshot" in server.admin.get("/console/state").text
        blocker.unlink()
        wait_for(lambda: "warnings" not in server.admin.get("/models").json(), "the warning to go")
        server.stop(signal.SIGKILL)
        server.start()
        assert names(server.admin) == {"m"}


@contextlib.asynccontextmanager
async def deployed(settings):
    """A registry that starts from its snapshots and writes them, with no server around it."""
    registry = Registry(settings, PoolManager(ManagerOptions()))
    deployment = Deployment(registry, workflows := Workflows(registry))
    registry.on_change = deployment.record
    async with workflows.running(), registry.running(), registry.manager.running():
        with contextlib.closing(deployment):
            await deployment.load()
            yield registry, workflows


def torchserve_settings(home, **flags):
    return load_properties(restore=True, flags=flags, environ={}, cwd=home)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMP", str(tmp_path))
    (tmp_path / "store").mkdir()
    write_archives(tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture(params=["json", "cfg"])
def kind(request, tmp_path, store):
    """Where the snapshots of one format go, and the settings of the next start."""
    if request.param == "json":
        settings = Settings(state_dir=tmp_path, model_store=store, load_models=[])
        return SnapshotKind("json", tmp_path / "snapshots", lambda: settings)
    flags = {"model_store": str(store), "workflow_store": str(store), "state_dir": str(tmp_path)}
    return SnapshotKind("cfg", tmp_path / "logs/config", lambda: torchserve_settings(tmp_path, **flags))


class SnapshotKind(NamedTuple):
    suffix: str
    folder: Path
    settings: Callable[[], Settings]


@pytest.mark.anyio
async def test_workflows_are_kept_even_through_a_start_that_cannot_open_them(kind, store):
    async with deployed(kind.settings()) as (_, workflows):
        await workflows.register(WorkflowSettings(name="pipeline", url="flow.war"))
    (store / "flow.war").rename(store / "away")
    async with deployed(kind.settings()) as (_, workflows):
        assert list(workflows.startup_errors) == ["pipeline"]
    (store / "away").rename(store / "flow.war")
    async with deployed(kind.settings()) as (_, workflows):
        assert list(workflows.listed) == ["pipeline"]


@pytest.mark.anyio
@pytest.mark.parametrize("release", ["with-splits", "before-one-form"])
async def test_a_stored_snapshot_opens_with_all_of_its_optional_fields(kind, release):
    """Each of these files was written by an earlier release, after the same calls to its API."""
    kind.folder.mkdir(parents=True)
    shutil.copy(*(RELEASED / release).glob(f"*.{kind.suffix}"), kind.folder)
    for _ in range(2):  # The second start reads what the first has written.
        settings = kind.settings()
        if kind.suffix == "json":
            settings = settings.model_copy(update={"load_models": ["c=m-1.0.mar", "c=m-2.0.mar"]})
        async with deployed(settings) as (registry, workflows):
            old, new = registry.versions("m")
            assert (registry.get("m"), registry.get("c").version) == (new, "2.0")
            assert (new.spec.batch_size, new.spec.max_batch_delay_ms) == (3, 7)
            assert (new.spec.response_timeout_s, new.spec.startup_timeout_s) == (30, 40)
            assert (old.spec.lazy, old.spec.idle_timeout_s) == (True, 90)
            assert (new.spec.autoscale, new.spec.scale_down_after_s, new.pool.max_workers) == (True, 15, 2)
            assert registry.traffic == {"m": Split(weights={"1.0": 1, "2.0": 9}), "c": Split(shadow="1.0")}
            assert registry.get("renamed").spec.handler == "handler.py:handle"
            assert workflows.listed["flow"].declared.response_timeout == 20
            assert (registry.startup_errors, registry.warnings) == ({}, {})


@pytest.mark.anyio
async def test_after_a_crash_what_could_not_be_opened_is_tried_again(tmp_path, store, monkeypatch):
    monkeypatch.setenv("RELIGHT_RUN_DIR", str(tmp_path / "run"))
    wanted = {"load_models": ["late.mar", "never.mar"], "load_workflows": ["late.war"]}
    settings = Settings(model_store=store, snapshots=False, lazy=True, **wanted)
    async with deployed(settings) as (registry, _):
        assert set(registry.startup_errors) == {"late", "never", "late (workflow)"}
    write_mar(store / "late.mar", VERSION)
    (store / "flow.war").rename(store / "late.war")
    async with deployed(settings) as (registry, workflows):
        assert set(registry.startup_errors) == {"never"}
        assert registry.get("late") and list(workflows.listed) == ["flow"]


@pytest.mark.anyio
@pytest.mark.parametrize("missing", [["m-2.0.mar"], ["m-1.0.mar", "m-2.0.mar"]])
async def test_a_rollback_outlives_a_crash_after_which_a_missing_version_opens(
    tmp_path, store, monkeypatch, missing
):
    models = [ModelSettings(url="m-1.0.mar"), ModelSettings(url="m-2.0.mar", default_version=True)]
    settings = Settings(model_store=store, state_dir=tmp_path, models=models, lazy=True)
    async with deployed(settings) as (registry, _):
        await registry.set_default("m", "1.0")
    for name in missing:
        (store / name).unlink()
    monkeypatch.setenv("RELIGHT_RUN_DIR", str(tmp_path / "run"))
    async with deployed(settings) as (registry, _):
        assert len(registry.startup_errors) == len(missing)
    write_archives(store)
    for run in "run", "next-run":  # After a crash, and then after an ordinary restart.
        monkeypatch.setenv("RELIGHT_RUN_DIR", str(tmp_path / run))
        async with deployed(settings) as (registry, _):
            assert (registry.get("m").version, len(registry.versions("m"))) == ("1.0", 2)


@pytest.mark.anyio
async def test_after_a_crash_a_store_that_could_not_be_listed_is_still_an_error(tmp_path, store, monkeypatch):
    monkeypatch.setenv("RELIGHT_RUN_DIR", str(tmp_path / "run"))
    for _ in range(2):
        async with deployed(Settings(model_store=store / "unmounted", snapshots=False)) as (registry, _):
            assert list(registry.startup_errors) == ["model_store"]


@pytest.mark.anyio
async def test_a_snapshot_does_not_fix_the_batch_size_of_a_hub_model_that_never_woke(tmp_path, monkeypatch):
    monkeypatch.setattr("app.sources.hub.describe._LIBRARIES", ())
    settings = torchserve_settings(tmp_path, state_dir=str(tmp_path), allowed_urls="hf:.*")
    async with deployed(settings) as (registry, _):
        await registry.register(ModelSettings(url="hf:org/m", lazy=True))
    assert [(each.name, each.batch_size) for each in torchserve_settings(tmp_path).models] == [("m", None)]


def test_what_a_crash_would_need_is_written_again_if_it_vanishes(tmp_path):
    snapshots = Snapshots(last_run := JsonFormat(tmp_path / "run", for_crashes=True))
    snapshots.record(saved := Saved(format=1, models=[], configured=Configured(digests={"m": "0"})))
    shutil.rmtree(tmp_path / "run")
    snapshots.catch_up()
    assert last_run.read() == saved


def test_a_snapshot_in_a_later_format_is_not_misread(tmp_path, caplog):
    (tmp_path / "0000000001.json").write_text(json.dumps({"format": 2, "models": [{"url": "a"}]}))
    assert JsonFormat(tmp_path).read() is None
    assert "format" in caplog.text


def write_empty_snapshot(settings):
    snapshots = Snapshots(TorchServeFormat(settings, Registry(settings, PoolManager(ManagerOptions()))))
    snapshots.record(Saved.nothing())
    snapshots.close()


@pytest.mark.anyio
async def test_an_edit_made_while_the_server_ran_counts_at_the_next_start(tmp_path):
    (tmp_path / "config.properties").write_text("job_queue_size=1")
    settings = torchserve_settings(tmp_path)
    (tmp_path / "config.properties").write_text("job_queue_size=2")
    write_empty_snapshot(settings)
    assert torchserve_settings(tmp_path).job_queue_size == 2


@pytest.mark.anyio
async def test_keys_fixed_in_config_properties_hold_after_a_restore(tmp_path):
    (tmp_path / "config.properties").write_text("authorization=keys\ninference_key=hunter2")
    for _ in range(2):
        write_empty_snapshot(torchserve_settings(tmp_path))
        settings = torchserve_settings(tmp_path)
        assert "hunter2" not in settings.restored_from.read_text()
        keys = Keys(settings.model_copy(update={"state_dir": tmp_path}))
        assert not keys.allows(Access.PREDICT, None)
        assert keys.allows(Access.PREDICT, "Bearer hunter2")


def test_a_stored_rollback_opens_with_the_split_that_it_ended():
    choice = JsonFormat(RELEASED / "with-rollbacks").read().traffic["fraud"]
    assert choice.split is None
    assert choice.configured == Split(shadow="2.0", max_error_rate=0.2, min_requests=10)
    assert [(each.version, each.errors, each.requests) for each in choice.rollbacks] == [("2.0", 10, 10)]
