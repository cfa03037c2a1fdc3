"""Real pools, workers, watchdog and scaler, around a fake runner and a clock that only the test moves."""

import threading
from dataclasses import dataclass, field, replace

import anyio
import pytest

from workers import clock, host
from workers.description import Description
from workers.errors import ServingError
from workers.failures import Failure
from workers.manager import PoolManager
from workers.messages import Field, Reply, Request
from workers.outcome import Fault, Outcome, Remedy
from workers.policies.sizes import Size
from workers.pools import builder
from workers.pools.pool import Pool
from workers.scaling import scaler
from workers.scheduling import worker
from workers.spec import ManagerOptions, ModelSpec

MB = 10**6
BUDGET = {"model_memory": 250 * MB}  # It holds two models of the default size.


@dataclass
class FakeModel:
    """What its workers do. A request's body is `hold`, `die`, `raise`, or any text to get back."""

    pool: Pool = None
    mb: int = 100
    code: str = "first"
    broken: bool = False
    slow_load: bool = False  # A load goes on until this is cleared.
    holding: bool = True  # So does a `hold`.
    deaths_after_load: int = 0
    loads: int = 0
    batches: list[list[str]] = field(default_factory=list)
    runners: list["FakeRunner"] = field(default_factory=list)

    @property
    def status(self):
        return self.pool.status.name

    @property
    def states(self):
        return [each.state.name for each in self.pool.workers]

    def ask(self, text="hi", **options):
        return self.pool.submit(Request(text, [Field("body", text.encode())], **options))


class FakeRunner:
    killable, shares_gil, asked_to_leave, pid = True, False, False, 0
    death = None

    def __init__(self, model, on_death):
        self.model, self.on_death, self.code = model, on_death, model.code
        self.pids = [model]  # For the fake gauge.
        self.killed = threading.Event()
        model.runners.append(self)

    def start(self):
        return None

    def load(self, threads):
        self.model.loads += 1
        if not self._wait_while(lambda: self.model.slow_load) or self.model.broken:
            failure = Failure(kind="load", type="OSError", message="the weights are away")
            return Outcome(fault=Fault(Remedy.REPLACE, "OSError", failure))
        if self.model.loads <= self.model.deaths_after_load:
            self.die()
        return Outcome(description=Description(entry=self.code))

    def run(self, requests, channel, threads):
        self.model.batches.append(texts := [request.id for request in requests])
        if "die" in texts or not self._wait_while(lambda: "hold" in texts and self.model.holding):
            return Outcome(fault=self.die())
        if "raise" in texts:
            failure = Failure(kind="handler", type="ValueError", message="no")
            return Outcome(fault=Fault(Remedy.SPLIT, "ValueError", failure))
        return Outcome([Reply(f"{text} from {self.code}".encode()) for text in texts])

    def die(self):
        self.death = Fault(Remedy.REPLACE, "Worker died", Failure(kind="death", type="SIGKILL", message=""))
        self.on_death()
        return self.death

    def interrupt(self, report):
        self.killed.set()
        report("handler.py:7", "")

    def close(self):
        pass

    def _wait_while(self, condition):
        while condition() and not self.killed.wait(0.001):
            pass
        return not self.killed.is_set()


class FakeGauge:
    def __init__(self, pids, device, *, in_server):
        self.read = self.after_load = lambda engine_bytes=0: Size(own=pids[0].mb * MB)


class Rig:
    def __init__(self, manager, folder):
        self.manager, self.folder = manager, folder
        self.models = {}
        self.now, self.ticks = 1000.0, 0

    async def add(self, name="m", workers=1, *, mb=100, packed=False, **options):
        """The model is returned at once. One that is `packed` has its files opened when it first wakes."""
        model = self.models[name] = FakeModel(mb=mb)
        options = {"isolation": "process", "max_batch_delay_ms": 0, **options}
        spec = ModelSpec(name=name, model_dir=self.folder, handler="handler.py", **options)
        model.pool = await self.manager.add(
            spec, opened=not packed, open=lambda: self.manager.replace(model.pool, spec)
        )
        model.pool.scale(workers, workers, wake=not spec.lazy)
        return model

    async def ready(self, name="m", workers=1, **options):
        model = await self.add(name, workers, **options)
        await answer(model.ask())
        await self.until(lambda: model.pool.settled and not any(each.busy for each in model.pool.workers))
        model.batches.clear()
        self.now += 0.01  # Models are ordered by their last use.
        return model

    async def hold(self, model, **options):
        """Return a request that a worker is busy with."""
        before, job = len(model.batches), model.ask("hold", **options)
        await self.until(lambda: len(model.batches) > before)
        self.now += 0.01
        return job

    async def reload(self, model, code, **options):
        model.code = code
        await self.manager.replace(model.pool, replace(model.pool.spec, **options))

    async def advance(self, seconds=0):
        """The watchdog and the scaler get to look both before and after."""
        for step in 0, seconds:
            self.now += step
            await self.until(lambda enough=self.ticks + 12: self.ticks >= enough)

    async def until(self, condition):
        with anyio.fail_after(20):
            while not condition():
                await anyio.sleep(0.001)


async def answer(job):
    with anyio.fail_after(20):
        return (await job.next_reply()).body.decode()


async def error(job):
    with pytest.raises(ServingError) as caught:
        await answer(job)
    return f"{caught.value.status} {caught.value.message}"


@pytest.fixture
async def rig(request, tmp_path, monkeypatch):
    """The test module's `OPTIONS` are the manager's."""
    (tmp_path / "handler.py").write_text("def predict(batch): return batch")
    rig = Rig(PoolManager(ManagerOptions(**getattr(request.module, "OPTIONS", {}))), tmp_path)

    def tick(last=False):
        rig.ticks += 1
        return 0.0

    def runner(setup, launcher, tags, on_death, *others):
        return FakeRunner(rig.models[setup.spec.name], on_death)

    monkeypatch.setattr(clock, "now", lambda: rig.now)
    monkeypatch.setattr(clock, "tick", tick)
    for module, name in (clock, "TICK_S"), (scaler, "TICK_S"), (scaler, "WAITING_TICK_S"):
        monkeypatch.setattr(module, name, 0.001)
    monkeypatch.setattr(builder, "ProcessRunner", runner)
    monkeypatch.setattr(worker, "Gauge", FakeGauge)
    monkeypatch.setattr(host, "count_gpus", lambda: 0)
    async with rig.manager.running():
        yield rig
        assert not rig.manager.fatal
