"""The registry as gRPC and workflows use it: no HTTP, and a real supervisor."""

import contextlib

import anyio
import pytest

from app.config.settings import ModelOptions, ModelSettings, Settings, WorkflowSettings
from app.registry.errors import ModelApiOff
from app.registry.registry import Registry
from app.registry.reload import reload_on_change
from app.registry.saved import Saved
from app.service import management
from app.workflows.registry import Workflows
from tests.app.workflows.support import write_war
from tests.support.server import write_mar
from workers.errors import InvalidModel, ModelNotFound, Unavailable
from workers.manager import PoolManager
from workers.pools.pool import Status
from workers.spec import ManagerOptions

pytestmark = pytest.mark.anyio

FILES = {"handler.py": "def handle(data, context): return data"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    write_mar(tmp_path / "store" / "m.mar", FILES)
    write_mar(tmp_path / "store" / "m2.mar", FILES, name="m", version="2.0")
    return tmp_path / "store"


@pytest.fixture
def started(tmp_path, store, monkeypatch):
    monkeypatch.setenv("TEMP", str(tmp_path))

    @contextlib.asynccontextmanager
    async def start(restored=(), **settings):
        defaults = {"model_store": store, "load_models": [], "state_dir": tmp_path / "state"}
        registry = Registry(Settings(**defaults | settings), PoolManager(ManagerOptions()))
        async with registry.running(), registry.manager.running():
            await registry.load_at_startup(Saved(format=1, models=restored))
            yield registry
        assert list(tmp_path.glob("relight-models-*")) == []

    return start


def idle(url, **options):
    return ModelSettings(url=url, min_workers=0, **options)


async def listing(registry):
    return await management.list_models(registry, management.Page(), secrets=True)


async def test_an_archive_that_cannot_be_opened_is_reported_until_someone_deals_with_it(
    started, store, caplog
):
    (store / "junk.mar").write_text("not a zip")
    gone = idle("gone.mar", name="gone")
    async with started([gone], models=[idle("junk.mar"), idle("m.mar")]) as registry:
        page = await listing(registry)
        assert [model["modelName"] for model in page["models"]] == ["m"]
        assert "neither a zip nor a tar" in page["startupErrors"]["junk"] in caplog.text
        assert registry.saved().models == [gone]
        with pytest.raises(Unavailable, match="could not be opened at start-up"):
            registry.get("junk")
        await registry.register(idle("m.mar", name="junk"))
        await registry.unregister("gone")
        assert (registry.startup_errors, registry.unopened) == ({}, {})


async def test_a_mended_archive_ends_its_error_though_its_manifest_gives_another_name(started, store):
    (store / "junk.mar").write_text("not a zip")
    async with started(models=[idle("junk.mar")]) as registry:
        write_mar(store / "junk.mar", FILES, name="mended")
        await registry.register(idle("junk.mar"), from_api=False)  # As `reload` does.
        assert registry.get("mended") and (registry.startup_errors, registry.unopened) == ({}, {})


async def test_a_missing_store_does_not_look_like_an_empty_one(started, tmp_path):
    async with started(model_store=tmp_path / "unmounted", load_models=None) as registry:
        assert "unmounted" in registry.startup_errors["model_store"]


@pytest.mark.parametrize(("pinned", "default"), [(False, "2.0"), (True, "1.0")])
async def test_the_configuration_wins_over_what_is_restored(started, pinned, default):
    restored = [idle("m.mar", name="m", batch_size=9), idle("m2.mar", name="m", default_version=True)]
    async with started(restored, models=[idle("m.mar", default_version=pinned)]) as registry:
        assert [(m.spec.batch_size, m.from_api) for m in registry.models()] == [(1, False), (1, True)]
        assert (registry.get("m").version, registry.startup_errors) == (default, {})


async def test_every_change_is_announced_with_enough_to_repeat_it(started):
    async with started(model_overrides={"m": {"1.0": ModelOptions(min_workers=5)}}) as registry:
        seen = []
        registry.on_change = lambda: seen.append(
            [(m.declared.url, m.declared.max_workers, m.declared.default_version) for m in registry.models()]
        )
        await registry.register(ModelSettings(url="m.mar"), initial_workers=0)
        await registry.register(idle("m2.mar"))
        await registry.scale("m", "2.0", 0, 3)
        await registry.set_default("m", "2.0")
        await registry.unregister("m", "1.0")
        assert seen[:5] == [
            [("m.mar", 0, True)],
            [("m.mar", 0, True), ("m2.mar", 0, False)],
            [("m.mar", 0, True), ("m2.mar", 3, False)],
            [("m.mar", 0, False), ("m2.mar", 3, True)],
            [("m2.mar", 3, True)],
        ]


async def test_a_hidden_model_is_served_but_not_listed(started):
    async with started() as registry:
        model = await registry.add(
            idle("m.mar"), registry.opener(from_api=True, at_startup=False), None, hidden=True
        )
        assert registry.get("m") is model
        assert (registry.models(), await listing(registry)) == ([], {"models": []})


async def test_a_cancelled_caller_does_not_stop_a_registration_halfway(started):
    async with started() as registry:
        changed = anyio.Event()
        registry.on_change = changed.set
        async with anyio.create_task_group() as caller:
            caller.start_soon(registry.register, idle("m.mar"))
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
            caller.cancel_scope.cancel()
        assert not changed.is_set()
        await changed.wait()
        assert registry.manager.pools == [registry.get("m").pool]


async def test_a_failed_install_leaves_the_name_free(started, store):
    write_mar(store / "needy.mar", {**FILES, "r.txt": "--no-such-flag"}, name="m", requirementsFile="r.txt")
    async with started(install_py_dep_per_model=True) as registry:
        with pytest.raises(InvalidModel, match="no-such-flag"):
            await registry.register(idle("needy.mar"))
        with pytest.raises(ModelNotFound):
            registry.get("m")
        await registry.register(idle("m.mar"))


async def test_without_the_model_api_only_scaling_and_defaults_work(started):
    async with started(models=[idle("m.mar")], enable_model_api=False) as registry:
        with pytest.raises(ModelApiOff):
            await management.register(registry, management.Registration(url="m2.mar"))
        with pytest.raises(ModelApiOff):
            await management.unregister(registry, "m", None)
        assert not (await management.scale(registry, "m", None, management.Scaling(min_worker=0))).finished
        assert (await management.set_default(registry, "m", "1.0")).finished


@pytest.mark.parametrize(("was_default", "default"), [(False, "1.0"), (True, "2.0")])
async def test_a_restored_archive_keeps_its_options_when_the_whole_store_loads(started, was_default, default):
    restored = [idle("m2.mar", name="m", batch_size=9, default_version=was_default)]
    overrides = {"m": {"1.0": ModelOptions(min_workers=0)}}
    async with started(restored, load_models=None, model_overrides=overrides) as registry:
        assert (registry.get("m", "2.0").spec.batch_size, registry.get("m").version) == (9, default)


async def test_a_stalled_download_does_not_hold_up_a_shutdown(started, store, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    async def register(url):
        with pytest.raises(Unavailable, match="shutting down"):
            await registry.register(idle(url))

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as silent:
        url = f"http://127.0.0.1:{silent.extra(anyio.abc.SocketAttribute.local_port)}/slow.mar"
        async with started(allowed_urls=[url]) as registry, anyio.create_task_group() as callers:
            callers.start_soon(register, url)
            connection = await silent.listeners[0].accept()
            registry.abort()
        await connection.aclose()
    assert (registry.models(), list(store.glob("*slow*"))) == ([], [])


async def test_with_reload_a_lazy_archive_stays_packed_and_is_still_watched(started, store, tmp_path):
    async with started(load_models=["m.mar"], lazy=True, reload=True) as registry:
        model = registry.get("m")
        assert list(tmp_path.glob("relight-models-*/*/handler.py")) == []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reload_on_change, registry)
            with anyio.fail_after(60):
                while model.spec.batch_size != 5:  # An edit counts only once the watch has begun.
                    write_mar(store / "m.mar", FILES, config={"batchSize": 5})
                    await anyio.sleep(0.5)
            tasks.cancel_scope.cancel()


async def test_a_reload_that_meets_a_lazy_models_first_request_leaves_it_its_files(started):
    async with started(load_models=["m.mar"], lazy=True, isolation="thread") as registry:
        model = registry.get("m")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.pool.described)
            tasks.start_soon(registry.reload, model)
        assert (model.spec.model_dir / "handler.py").exists()


async def test_a_workflows_lazy_model_waits_for_its_first_request_and_its_functions_do_not(started, store):
    write_war(store / "flow.war", "models: {m: {url: m.mar}}\ndag: {first: [m]}")
    async with started(lazy=True) as registry, (workflows := Workflows(registry)).running():
        nodes = (await workflows.register(WorkflowSettings(url="flow.war"))).models
        assert (nodes["first"].pool.status, nodes["m"].pool.status) == (Status.READY, Status.SLEEPING)
        await nodes["m"].pool.described()
        assert nodes["m"].pool.has_loaded


@pytest.mark.parametrize("reload", [False, True])
async def test_a_lazy_hub_model_is_listed_and_checked_without_a_download(started, monkeypatch, reload):
    monkeypatch.setattr("app.sources.hub.describe._LIBRARIES", ())
    monkeypatch.delattr("app.sources.hub.describe.fetch")
    models = [
        ModelSettings(url="hf:org/unknown"),
        ModelSettings(url="hf:org/embed", task="embeddings"),
        ModelSettings(url="hf:org/cut", task="text-generation", config={"hub": {"truncate": True}}),
        ModelSettings(url="hf:org/two", task="reranking", config={"hub": {"task": "embeddings"}}),
    ]
    overrides = {"embed": {"1.0": ModelOptions(max_batch_delay_ms=9)}}
    async with started(models=models, model_overrides=overrides, lazy=True, reload=reload) as registry:
        unknown, embed = (model.spec for model in registry.models())
        assert (unknown.task, embed.task) == (None, "embeddings")
        assert (embed.batch_size, embed.max_batch_delay_ms) == (32, 9)
        assert "truncate does not go with text-generation" in registry.startup_errors["cut"]
        assert "task is reranking, but the hub model's is embeddings" in registry.startup_errors["two"]
