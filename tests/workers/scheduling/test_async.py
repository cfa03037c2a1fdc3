from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty import FAULTY, error_of, line_of
from tests.support.server import wait_for, write_mar

ASYNC = """
    import asyncio, sys, time, uuid
    from pathlib import Path
    from ts.handler_utils.utils import send_intermediate_predict_response

    class Handler:
        def initialize(self, context):
            self.loop, self.instance = asyncio.get_event_loop(), uuid.uuid4().hex
            assert not self.loop.is_running()

        async def handle(self, data, context):
            job = data[0]["body"]
            await getattr(self, job["do"])(job, context)
            same_loop = self.loop is asyncio.get_running_loop()
            return [{"instance": self.instance, "same_loop": same_loop, "id": context.get_request_id(0)}]

        async def nothing(self, job, context):
            pass

        async def gate(self, job, context):
            Path(job["gate"]).touch()
            while Path(job["gate"]).exists():
                send_intermediate_predict_response([""], context.request_ids, "", 200, context)
                await asyncio.sleep(0.02)

        async def fail(self, job, context):
            raise ValueError("bad input")

        async def cancel(self, job, context):
            raise asyncio.CancelledError

        async def hang(self, job, context):
            await asyncio.Event().wait()

        async def block(self, job, context):
            time.sleep(3600)

        async def block_later(self, job, context):
            def block():
                Path(job["gate"]).touch()
                time.sleep(3600)

            self.loop.call_later(0.1, block)

        async def block_briefly(self, job, context):
            Path(job["gate"]).touch()
            time.sleep(1.2)

        async def exit(self, job, context):
            sys.exit(3)

        async def until_left(self, job, context):
            send_intermediate_predict_response(["begun"], context.request_ids, "", 200, context)
            while not context.client_disconnected(0):
                await asyncio.sleep(0.02)
            Path(job["gate"]).touch()
"""


@pytest.fixture
def model(deploy, isolation):
    return deploy(ASYNC, asyncCommunication=True, isolation=isolation, responseTimeout=2)


def test_calls_run_on_the_loop_that_initialize_saw_each_with_its_own_context(model):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: model.ask(), range(16)))
    assert all(response.json()["same_loop"] for response in responses)
    assert [r.json()["id"] for r in responses] == [r.headers["x-request-id"] for r in responses]


def test_an_exception_or_a_timeout_fails_only_its_own_call(model, gate):
    instance = model.answer()["instance"]
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(model.answer, "gate", gate=gate)
        wait_for(gate.exists)
        assert "ValueError" in error_of(model.ask("fail"), 503)
        assert error_of(model.ask("cancel"), 503)
        timed_out = model.ask("hang")
        gate.unlink()
    assert "responseTimeout (2 s)" in error_of(timed_out, 504)
    assert timed_out.json()["type"] == "RequestTimeoutException"
    assert model.last_failure()["line"] == line_of(ASYNC, "Event().wait")
    assert bystander.result()["instance"] == instance
    assert model.describe()["restarts"] == 0


@pytest.mark.parametrize(("do", "status"), [("block", 504), ("exit", 500)])
def test_a_worker_whose_loop_is_blocked_or_exits_is_rebuilt(model, do, status):
    instance = model.answer()["instance"]
    error_of(model.ask(do), status)
    assert model.answer()["instance"] != instance
    assert model.last_failure()["file"].endswith("handler.py")


def test_a_call_that_had_to_wait_for_the_loop_still_times_out_alone(model, gate):
    with ThreadPoolExecutor() as pool:
        pool.submit(model.ask, "block_briefly", gate=gate)
        wait_for(gate.exists)
        error_of(model.ask("hang"), 504)
    assert model.last_failure()["line"] == line_of(ASYNC, "Event().wait")
    assert model.describe()["restarts"] == 0


def test_a_worker_whose_calls_only_ever_time_out_is_rebuilt(deploy, isolation):
    model = deploy(ASYNC, asyncCommunication=True, isolation=isolation, responseTimeout=0.5)
    instance = model.answer()["instance"]
    for hangs, survives in [(2, True), (2, True), (3, False)]:
        for _ in range(hangs):
            error_of(model.ask("hang"), 504)
        assert (model.answer()["instance"] == instance) is survives


def test_a_retired_worker_whose_loop_is_blocked_between_calls_is_ended(server, deploy, gate):
    model = deploy(ASYNC, asyncCommunication=True, isolation="process")
    pid = model.describe()["workers"][0]["pid"]
    model.answer("block_later", gate=gate)
    wait_for(gate.exists)
    server.admin.put(f"/models/{model.name}", params={"min_worker": 0})
    assert "event loop is blocked" in model.last_failure()["message"]
    wait_for(lambda: not psutil.pid_exists(pid), "the child to be gone")


def test_a_call_can_tell_that_its_client_left(server, model, gate):
    job = {"do": "until_left", "gate": str(gate)}
    with server.client.stream("POST", f"/predictions/{model.name}", json=job) as response:
        pieces = response.iter_text()  # Kept: dropping it would close the connection.
        assert next(pieces) == "begun"
        assert not gate.exists()
    assert wait_for(gate.exists)


def test_unregistering_lets_calls_in_flight_finish(server, model, gate):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(model.ask, "gate", gate=gate)
        wait_for(gate.exists)
        removal = pool.submit(server.admin.delete, f"/models/{model.name}")
        wait_for(lambda: model.ask().status_code == 404)
        gate.unlink()
    assert call.result().json()["same_loop"]
    assert removal.result().status_code == 200


def test_an_async_function_is_awaited_at_load_too(deploy):
    source = """
        loaded = []

        async def handle(data, context):
            if data is None:
                return loaded.append(True)
            return [loaded]
    """
    assert deploy(source, asyncCommunication=True).answer() == [True]


def test_an_async_handler_without_its_setting_is_told_so(deploy):
    assert "asyncCommunication" in error_of(deploy(ASYNC).ask(), 503)


def test_an_envelope_is_refused_by_name(server):
    write_mar(server.store / "both.mar", FAULTY, config={"asyncCommunication": True, "envelope": "json"})
    assert "asyncCommunication" in error_of(server.register("both.mar"), 400)


def test_a_failed_load_leaves_no_event_loop_open(server):
    source = "async def handle(data, context): raise OSError('no weights')"
    write_mar(server.store / "broken.mar", source, config={"asyncCommunication": True, "isolation": "thread"})
    process = psutil.Process(server.process.pid)
    before = process.num_fds()
    for _ in range(3):
        assert "no weights" in error_of(server.register("broken.mar", initial_workers=1), 500)
    wait_for(lambda: process.num_fds() <= before, "the descriptors to be closed")


def test_a_call_sees_the_context_variables_that_the_load_set(deploy):
    source = """
        import contextvars
        where = contextvars.ContextVar("where", default="lost")

        def load():
            where.set("kept")

        async def predict(job: dict):
            return [where.get()]
    """
    assert deploy(source).answer() == ["kept"]
