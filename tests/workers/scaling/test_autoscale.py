"""Workers follow the queue, on a real server."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import wait_for

# However many workers there are, they answer one at a time.
ONE_AT_A_TIME = """
    import fcntl, time

    def handle(data, context):
        with open(__file__) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            time.sleep(0.03)
        return [{}]
"""


@contextlib.contextmanager
def crowd(model):
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            model.answer("sleep", seconds=0.05)

    with ThreadPoolExecutor(8) as clients:
        asking = [clients.submit(keep_asking) for _ in range(8)]
        try:
            yield
        finally:
            done.set()
        for each in asking:
            each.result()


def test_workers_come_with_a_queue_and_go_without_one(server, heavy):
    model = heavy()
    params = {"autoscale": True, "min_worker": 0, "max_worker": 3, "scale_down_after": 0.5}
    assert server.admin.put(f"/models/{model.name}", params=params).status_code == 202
    with crowd(model):
        wait_for(lambda: model.placements() == [("thread", "READY")] * 3, "three workers", timeout=30)
    model.wait_asleep()
    model.wait_logged("Growing from 2 workers to 3, because requests keep waiting")
    model.wait_logged("Shrinking from 3 workers to 1, because the last 0.5 s needed no more than")
    model.answer()


def test_a_worker_that_does_not_help_is_taken_away_again(deploy):
    model = deploy(ONE_AT_A_TIME, {"autoscale": True, "max_worker": 4})
    with crowd(model):
        model.wait_logged("Shrinking from 2 workers to 1, because 2 answered")
    assert model.describe()["targetWorkers"] == 1
