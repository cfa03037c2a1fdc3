"""How long an engine may go without passing a health check. Time is counted in rounds, made short here."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from workers.handling.engine import health


@pytest.mark.parametrize(
    ("busy", "status", "limit"),
    [(False, None, "0.01 s"), (True, None, "0.05 s"), (True, 503, "0.01 s")],
    ids=["idle and silent", "generating in its one thread", "busy and unhealthy"],
)
def test_only_an_engine_that_may_be_busy_gets_the_whole_response_timeout(monkeypatch, busy, status, limit):
    monkeypatch.setattr(health, "ROUND_S", 0.001)
    monkeypatch.setattr(health, "UNHEALTHY_S", 0.01)

    @contextlib.asynccontextmanager
    async def ask(*_):
        if status is None:
            await asyncio.Event().wait()
        yield SimpleNamespace(status=status, read=lambda: asyncio.sleep(0))

    async def watch():
        engine = SimpleNamespace(death=asyncio.Future(), family=list)
        watched = health.Health(engine, SimpleNamespace(ask=ask), response_timeout_s=0.05)
        with watched.counting_request() if busy else contextlib.nullcontext():
            return await watched.watch()

    assert f"passed no health check for {limit}" in asyncio.run(watch()).failure.message
