"""Random faults and management calls under mixed load. Every request gets one answer, and it is its own.

The seed fixes what each client asks for. How their requests interleave is up to the machine.
"""

import collections
import contextlib
import json
import operator
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest

from tests.support.heavy import HEAVY
from tests.support.jobs import Job
from tests.support.server import TIMEOUT_S, Server, wait_for, write_mar
from tests.support.wire import connect, head, read_response

CLIENTS = 12
SETTINGS = {"maxBatchDelay": 2, "responseTimeout": 0.6, "splitFailedBatches": True}
MODELS = {
    "thread": {"isolation": "thread"},
    "thread-batched": {"isolation": "thread", "batchSize": 8},
    "process": {"isolation": "process", "recycleAfterRequests": 400},
    "process-batched": {"isolation": "process", "batchSize": 8},
    "process-napping": {"idleTimeout": 0.05},
}
# The budget has room for one of these beside the rest, so each evicts the other. They are seldom asked for.
RIVAL = {"lazy": True, "idleTimeout": 2, "handler": {"mb": 300}}
RIVALS = {"process-rival": RIVAL, "process-rival-batched": RIVAL | {"batchSize": 8}}
BUDGET = "599MB"
# What each fault is answered with, and how often it is asked for in a thousand requests.
FAULTS = {"fail": (503, 20), "refuse": (422, 20), "sys_exit": (500, 3), "loop": (504, 1), "sleep": (504, 1)}
FAULTS["log_for_ever"] = (504, 1)
DEATHS = {"os_exit": (500, 2), "sigkill": (500, 2), "segfault": (500, 2), "swallow": (504, 1)}
LEAVES = 10
JOBS = 100  # So many in a thousand are submitted as jobs.


class Usage(NamedTuple):
    threads: int
    descriptors: int
    children: int
    files: int


class Chaos:
    def __init__(self, server, seed, intensity, models=MODELS | RIVALS):
        self.models = models
        self.server, self.seed, self.intensity = server, seed, intensity
        self.request_ids = []
        self.jobs = []  # Each accepted one's path, its model, what it asked for, and that model's faults.
        self.outcomes = collections.Counter()
        self.changes = collections.Counter()
        self._lock = threading.Lock()

    def run(self, requests):
        """Each call is a new round, with requests of its own."""
        seeds = [f"{self.seed}-{len(self.request_ids)}-{client}" for client in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, seed, requests // CLIENTS + 1) for seed in seeds]
            rng = random.Random(f"{seeds[0]}-manager")
            while not all(client.done() for client in clients):
                self._manage(rng)
        for client in clients:
            client.result()

    def settle(self):
        for name, config in self.models.items():
            self._scale(name, 1)
            description = self.server.wait_ready(name, 0 if "idleTimeout" in config else 1)
            assert description["jobQueueStatus"]["pendingRequests"] == 0

    def usage(self):
        process = psutil.Process(self.server.process.pid)
        # From inside, to leave out anyio's pool of idle threads and a snapshot being written.
        ours = self.server.predict("census").json()
        files = sum(path.is_file() for path in self.server.tmp.rglob("*.py"))
        wait_for(lambda: len(process.net_connections("tcp")) == 1, "every connection to close", timeout=30)
        return Usage(ours, process.num_fds(), len(process.children(recursive=True)), files)

    def _client(self, seed, count):
        rng, names = random.Random(seed), list(self.models)
        with connect(self.server) as sock:  # Kept open, so that a second answer would be read as the next.
            for number in range(count):
                (name,) = rng.choices(names, [self.intensity if each in RIVALS else 20 for each in names])
                faults = FAULTS | (DEATHS if name.startswith("process") else {})
                weights = [weight * self.intensity for _, weight in faults.values()]
                (do,) = rng.choices([*faults, "nothing"], [*weights, 1000 - sum(weights)])
                job = {"do": do, "n": f"{seed}-{number}", "seconds": 2, "pad": "x" * 4 ** rng.randrange(8)}
                body = json.dumps(job).encode()
                headers = ["Content-Type: application/json", f"Content-Length: {len(body)}"]
                if is_job := name not in RIVALS and rng.randrange(1000) < JOBS:
                    headers += ["Prefer: respond-async", f"Idempotency-Key: {job['n']}"]
                request = head(f"/predictions/{name}", *headers) + body
                if rng.randrange(1000) < LEAVES:
                    with connect(self.server) as impatient:
                        impatient.sendall(request[: rng.choice([None, -1])])
                sock.sendall(request)
                if (response := read_response(sock)).status == 202 and is_job:
                    self.jobs.append((response.headers["location"], name, job, faults))
                else:
                    self._check(name, job, faults, response)
                    assert not is_job, response.body

    def collect_jobs(self):
        """Each that was accepted must end with its own answer."""
        with connect(self.server) as sock:
            for path, name, job, faults in self.jobs:
                sock.sendall(head(f"{path}?wait={TIMEOUT_S}", method="GET"))
                found = json.loads(read_response(sock).body)
                sock.sendall(head(f"{path}/result", method="GET"))
                response = read_response(sock)
                response.headers.replace_header("x-request-id", found["request_id"])
                assert found["status"] == ("succeeded" if response.status == 200 else "failed"), found
                self._check(name, job, faults, response)

    def _check(self, name, job, faults, response):
        answer, request_id = json.loads(response.body), response.headers["x-request-id"]
        expected = faults[job["do"]][0] if job["do"] in faults else 200
        if response.status == 200:
            assert (expected, answer["n"]) == (200, job["n"])
        elif response.status == 422:
            assert (expected, answer["message"]) == (422, "not today")
        else:
            assert request_id in answer["message"], answer
        outcome = "as asked" if response.status == expected else "with its batch"
        # Only a death or a hang takes the rest of a batch with it. A busy machine may time out any request.
        if response.status not in (expected, 504):
            assert response.status == 500 and name.endswith("batched"), (name, job["do"], answer)
        with self._lock:
            self.request_ids.append(request_id)
            self.outcomes[response.status, outcome] += 1

    def _manage(self, rng):
        admin, (name, config) = self.server.admin, rng.choice(list(self.models.items()))
        change = rng.choice(["scale", "new version", "broken version", "look"])
        if change == "scale":
            self._scale(name, 1 if name in RIVALS else rng.randint(1, 3))
        elif change == "new version":
            old, new = self.server.describe(name)["modelVersion"], str(self.changes.total() + 2)
            self.server.deploy(name, HEAVY, version=new, config=SETTINGS | config)
            assert admin.put(f"/models/{name}/{new}/set-default").status_code == 200
            assert admin.delete(f"/models/{name}/{old}").status_code == 200
        elif change == "broken version":
            write_mar(self.server.store / "bad.mar", "1 / 0", name=name, version="bad", config=config)
            assert self.server.register("bad.mar", initial_workers=1, lazy=False).status_code == 500
        else:
            assert [admin.get(path).status_code for path in ("/metrics", "/ping", "/livez")] == [200] * 3
        self.changes[change] += 1
        time.sleep(rng.uniform(0, 0.2))

    def _scale(self, name, workers):
        response = self.server.admin.put(
            f"/models/{name}", params={"min_worker": workers, "synchronous": True}
        )
        assert response.status_code == 200, response.text


CENSUS = """
    import threading

    def handle(data, context):
        return [sum(not thread.name.startswith(("AnyIO", "snapshot")) for thread in threading.enumerate())]
"""


@pytest.mark.parametrize(
    ("seed", "requests", "intensity"),
    [(1, 600, 3), pytest.param(2, 24_000, 1, marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
)
def test_every_request_gets_its_own_answer_and_nothing_is_left_over(seed, requests, intensity):
    # A thread that sleeps through its deadline is stuck for a moment, and these models may not move.
    with Server(
        {"max_stuck_threads": 100, "model_memory": BUDGET}, args=["--timeout-keep-alive", "600"]
    ) as server:
        server.deploy("census", CENSUS)
        for name, config in (MODELS | RIVALS).items():
            server.deploy(name, HEAVY, config=SETTINGS | config)
        chaos, process = Chaos(server, seed, intensity), psutil.Process(server.process.pid)
        chaos.settle()
        Job.submit(server.client, "/predictions/census").ended()  # The store keeps its thread and its files.
        before = chaos.usage()

        chaos.run(requests // 4)
        warm_mb = process.memory_info().rss / 2**20
        chaos.run(requests - requests // 4)
        chaos.collect_jobs()
        chaos.settle()

        assert len(set(chaos.request_ids)) == len(chaos.request_ids) >= requests
        assert {status for status, _ in chaos.outcomes} == {200, 422, 500, 503, 504}
        assert len(chaos.jobs) > requests * JOBS / 2000
        assert chaos.outcomes[200, "as asked"] > 0.6 * requests
        assert server.log.count("needs the room") > 1 and server.log.count("Waking, because a request") > 1
        samples = []

        def is_back():
            samples.append(chaos.usage())
            return all(map(operator.le, samples[-1], before))

        with contextlib.suppress(TimeoutError):
            wait_for(is_back, timeout=30)
        # One more sample could catch the server with a file open, as when it reads a worker's memory.
        after, end_mb = samples[-1], process.memory_info().rss / 2**20
        print(dict(chaos.outcomes), dict(chaos.changes), before, after, f"{warm_mb:.0f} to {end_mb:.0f} MB")
        assert all(map(operator.le, after, before)), (before, after)
        assert end_mb < warm_mb + 40  # Keeping each request's body would add 50 MB to the long run.
        assert server.client.get("/livez").status_code == 200
        assert "unexpected" not in server.log and "Failed to answer" not in server.log
