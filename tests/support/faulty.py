"""A handler that misbehaves on request, and ways to drive it."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import wait_for

# Placement would give this handler a process if it saw what `hidden` imports, and tests want it in a thread.
FAULTY = """
    import logging, re, sys, threading, time, uuid
    from pathlib import Path
    from ts.utils.util import PredictionException

    hidden = __builtins__["__import__"]
    ctypes, os = hidden("ctypes"), hidden("os")
    IMPORT = uuid.uuid4().hex
    hoard = []

    class Faulty:
        def initialize(self, context):
            self.instance = uuid.uuid4().hex
            settings = context.model_yaml_config.get("handler", {})
            if "broken_while" in settings and Path(settings["broken_while"]).exists():
                raise OSError("the weights are not mounted")
            if "loading_while" in settings:
                while Path(settings["loading_while"]).exists():
                    time.sleep(0.01)

        def handle(self, data, context):
            jobs = [row["body"] for row in data]
            for job in jobs:
                if "seen" in job:
                    with open(job["seen"], "a") as file:
                        file.write(f"{job.get('n')}\\n")
                getattr(self, job.get("do", "nothing"))(job)
            version = context.manifest["model"]["modelVersion"]
            about = {"import": IMPORT, "instance": self.instance, "pid": os.getpid(), "version": version}
            return [{"n": job.get("n"), "batch": len(jobs), **about} for job in jobs]

        def nothing(self, job):
            pass

        def gate(self, job):
            Path(job["gate"]).touch()
            while Path(job["gate"]).exists():
                time.sleep(0.01)

        def sleep(self, job):
            time.sleep(job.get("seconds", 3600))

        def loop(self, job):
            while True:
                pass

        def log_for_ever(self, job):
            while True:
                logging.getLogger(__name__).debug("not converged yet")

        def lock(self, job):
            lock = threading.Lock()
            lock.acquire()
            lock.acquire()

        def swallow(self, job):
            while True:
                try:
                    time.sleep(0.05)
                except:
                    pass

        def hold_gil(self, job):
            ctypes.PyDLL(None).sleep(job["seconds"])

        def fail(self, job):
            raise ValueError("bad input at /secret/path")

        def refuse(self, job):
            raise PredictionException("not today", 422)

        def sys_exit(self, job):
            sys.exit(3)

        def os_exit(self, job):
            print("last words", end="")
            os._exit(7)

        def sigkill(self, job):
            os.kill(os.getpid(), 9)

        def segfault(self, job):
            ctypes.string_at(0)

        def overflow(self, job):
            tree = ()
            for _ in range(1_000_000):
                tree = (tree,)
            hash(tree)  # It recurses in C.

        def backtrack(self, job):
            re.match("(a+)+$", "a" * 60 + "b")

        def leak(self, job):
            hoard.append(b"x" * job["mb"] * 2**20)
"""

_numbers = itertools.count()


class Model:
    """A deployed model under a name of its own."""

    def __init__(self, server, source=FAULTY, params=None, **config):
        self.server, self.name = server, f"m{next(_numbers)}"
        server.deploy(self.name, source, params, config=config)

    def ask(self, do="nothing", **job):
        job = {key: value if isinstance(value, int | float) else str(value) for key, value in job.items()}
        return self.server.predict(self.name, json={"do": do, **job})

    def answer(self, do="nothing", **job):
        response = self.ask(do, **job)
        assert response.status_code == 200, response.text
        return response.json()

    def describe(self):
        return self.server.describe(self.name)

    def placements(self):
        return [(worker["placement"], worker["state"]) for worker in self.describe()["workers"]]

    def wait_placed(self, placement):
        """Return the reason, once its only worker is ready there."""
        wait_for(lambda: self.placements() == [(placement, "READY")], f"{self.name} to be in a {placement}")
        return self.describe()["workers"][0]["placementReason"]

    def last_failure(self):
        return wait_for(lambda: self.describe()["failures"], "a failure")[-1]

    def logged(self, text):
        """This model's lines of the text log that hold `text`."""
        return [
            line for line in self.server.log.split("\n") if f"model={self.name}/" in line and text in line
        ]

    def wait_logged(self, text):
        return wait_for(lambda: self.logged(text), f"{text!r} in the log", timeout=30)[0]

    def wait_queued(self, count):
        wait_for(lambda: self.describe()["jobQueueStatus"]["pendingRequests"] == count, f"{count} to queue")

    @contextlib.contextmanager
    def queued(self, gate, jobs):
        """Occupy the worker and queue `jobs` behind it, in order. On exit the yielded futures are done."""
        with ThreadPoolExecutor(len(jobs) + 1) as pool:
            pool.submit(self.ask, "gate", gate=gate)
            try:
                wait_for(gate.exists, "the worker to be busy")
                futures = []
                for job in jobs:
                    futures.append(pool.submit(self.ask, **job))
                    self.wait_queued(len(futures))
                yield futures
            finally:
                gate.unlink(missing_ok=True)


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["code"] == status
    return response.json()["message"]


def line_of(source, text):
    return next(number for number, line in enumerate(source.split("\n"), 1) if text in line)
