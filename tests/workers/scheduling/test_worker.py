"""A worker's thread against an event loop that is late."""

import contextlib

import anyio
import pytest

from tests.support.server import wait_for
from workers.manager import PoolManager
from workers.messages import Field, Request
from workers.spec import ManagerOptions, ModelSpec

pytestmark = pytest.mark.anyio

WAITS_AT_GATE = """
import pathlib, time

def predict(text: str) -> str:
    while pathlib.Path({gate!r}).exists():
        time.sleep(0.01)
    return text
"""


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_a_request_is_answered_if_its_model_is_scaled_down_just_as_a_load_ends(
    tmp_path, gate, isolation
):
    (tmp_path / "handler.py").write_text(WAITS_AT_GATE.format(gate=str(gate)))
    gate.touch()
    manager = PoolManager(ManagerOptions())
    async with manager.running():
        pool = await manager.add(
            ModelSpec(name="m", model_dir=tmp_path, handler="handler.py", isolation=isolation)
        )
        pool.scale(1, 1)
        job = pool.submit(Request("id", [Field("body", b"hello", "text/plain")]))

        # These waits block the event loop, so the pool has not heard of the load when it is scaled.
        wait_for(lambda: pool.workers[0].size, "the load to end")
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not pool.queue, "a worker that takes the request too early", timeout=0.2)
        pool.scale(0, 0)
        gate.unlink()

        with anyio.fail_after(30):
            assert (await job.next_reply()).body == b"hello"
