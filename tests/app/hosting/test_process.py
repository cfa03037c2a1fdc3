"""A server whose event loop is the limit says so."""

from types import SimpleNamespace

import anyio
import pytest

from app.config.settings import Settings
from app.hosting import process


class OutOfSeconds(Exception):
    pass


@pytest.mark.parametrize(
    ("cores", "shares", "warnings"),
    [
        (4, [0.9] * 20, 1),
        (4, [0.1] * 20, 0),
        (4, [0.9, 0.9, 0.9, 0.9, 0.1] * 4, 0),
        (1, [0.9] * 20, 0),
    ],
    ids=["busy", "idle", "bursts", "no core to spare"],
)
def test_a_loop_that_stays_busy_names_the_setting_once(monkeypatch, caplog, cores, shares, warnings):
    past = []

    async def a_second(_):
        if len(past) == len(shares):
            raise OutOfSeconds
        past.append(shares[len(past)])

    async def watch():
        try:
            await process.notice_a_busy_loop(Settings())
        except OutOfSeconds:
            return

    monkeypatch.setattr(
        process, "time", SimpleNamespace(monotonic=past.__len__, thread_time=lambda: sum(past))
    )
    monkeypatch.setattr(process, "anyio", SimpleNamespace(sleep=a_second))
    monkeypatch.setattr(process.host, "cpu_quota", lambda: cores)
    monkeypatch.setattr(process.log, "handlers", [caplog.handler])
    monkeypatch.setattr(process.log, "propagate", False)
    anyio.run(watch)
    assert caplog.text.count("--processes") == warnings
