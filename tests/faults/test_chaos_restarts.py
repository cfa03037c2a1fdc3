"""The chaos run under the supervisor, while the server itself crashes, freezes and is killed."""

import contextlib
import http.client
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.app.cli.commands import SHOUT, Serve, write
from tests.faults.test_chaos import CLIENTS, MODELS, SETTINGS, Chaos
from tests.support.faulty import FAULTY
from tests.support.server import wait_for

# Each habit would give one client another's answer if two workers shared a process.
HABITS = """
    import contextlib, io, os, sys, tempfile, time
    import house

    house.declare("requests")

    def predict(batch):
        (job,) = batch
        if job["exit"]:
            sys.exit(1)
        house.current = job["n"]
        file = os.path.join(tempfile.gettempdir(), f"upload-{os.getpid()}")
        with open(file, "w") as upload, contextlib.redirect_stdout(io.StringIO()) as printed:
            upload.write(job["n"])
            time.sleep(0.005)
            print(job["n"], end="")
        return [[house.current, open(file).read(), printed.getvalue()]]
"""
HOUSE = """
    _names = set()

    def declare(name):
        assert name not in _names
        _names.add(name)
"""
HABIT_CLIENTS = 2
DIED = "has died; the log"  # What a client hears if its request was with another process.
BROKEN = (ConnectionResetError, BrokenPipeError, http.client.IncompleteRead, httpx.TransportError)


class WithRestarts(Chaos):
    def __init__(self, server, seed, ends):
        # A memory budget would keep every model in one process, so there are no rivals for it.
        super().__init__(server, seed, intensity=1, models=MODELS)
        self.ends = list(ends)
        self.lost = 0
        self._dying = threading.Event()
        self._last_death = 0.0

    @contextlib.contextmanager
    def may_be_in_hand(self):
        """A connection may break only if a server that could have accepted it has died since."""
        opened = time.monotonic()
        try:
            yield
        except BROKEN as error:
            assert not isinstance(error, httpx.ConnectError | httpx.TimeoutException)
            assert self._dying.is_set() or opened < self._last_death
            with self._lock:
                self.lost += 1

    def habits(self, seed):
        rng, answered = random.Random(seed), 0
        while self.ends or answered < 50:
            job = {"n": str(rng.random()), "exit": rng.random() < 0.02}
            with self.may_be_in_hand():
                response = self.server.predict("habits", json=job)
                if DIED in response.text:
                    raise ConnectionResetError
                assert response.status_code == 500 if job["exit"] else response.json() == [job["n"]] * 3
                answered += 1
            time.sleep(0.02)  # It leaves the cores to the other clients.

    def _client(self, seed, count):
        for part in range(0, count, 20):
            with self.may_be_in_hand():
                super()._client(f"{seed}-{part}", 20)

    def _check(self, name, job, faults, response):
        if DIED in response.body:
            raise ConnectionResetError
        super()._check(name, job, faults, response)

    def _manage(self, rng):
        super()._manage(rng)
        if self.ends and self.changes.total() % 10 == 0:
            self._end_the_server(self.ends[0], rng)
            del self.ends[0]

    def _end_the_server(self, how, rng):
        restarts = self.server.log.count("starts again")
        self._dying.set()
        if how == "kill":
            rng.choice(self.server.server_processes()).kill()
        else:
            with contextlib.suppress(httpx.TransportError):
                assert DIED in self.server.predict("pinned", json={"do": how}).text
        self.server.wait_log("starts again", restarts + 1)
        self._last_death = time.monotonic()
        self._dying.clear()
        wait_for(lambda: self.server.client.get("/readyz").is_success, "the next server")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("processes", [1, 2])
def test_only_the_requests_in_hand_are_lost_when_the_server_itself_dies(tmp_path, processes):
    ends = ["segfault", "backtrack", "kill", "overflow"]
    write(tmp_path, {"house.py": HOUSE})
    settings = {"max_stuck_threads": 100, "processes": processes}
    server = Serve("shout.py", files={"shout.py": SHOUT}, settings=settings, env={"PYTHONPATH": tmp_path})
    server.settings["model_store"] = server.store
    with server, ThreadPoolExecutor() as pool:
        server.deploy("habits", HABITS, {"initial_workers": 2})
        server.deploy("pinned", FAULTY, config={"isolation": "thread", "responseTimeout": 4.5})
        for name, config in MODELS.items():
            server.deploy(name, FAULTY, config=SETTINGS | config)
        chaos = WithRestarts(server, 3, ends)
        habits = [pool.submit(chaos.habits, seed) for seed in range(HABIT_CLIENTS)]
        try:
            while chaos.ends:
                chaos.run(1500)
        finally:
            chaos.ends.clear()
        assert [client.result() for client in habits] == [None] * HABIT_CLIENTS
        chaos.collect_jobs()
        chaos.settle()

        print(dict(chaos.outcomes), dict(chaos.changes), f"{chaos.lost} lost", f"{len(chaos.jobs)} jobs")
        assert len(chaos.jobs) > 100
        assert 0 < chaos.lost <= (CLIENTS + HABIT_CLIENTS) * len(ends)
        assert len(set(chaos.request_ids)) == len(chaos.request_ids) > 1000
        assert server.log.count("The server crashed") == 2 and server.log.count("The server froze") == 1
        assert "unexpected" not in server.log and "Failed to answer" not in server.log
