"""Submitting jobs to a running server, and following them."""

from tests.support.faulty import FAULTY
from tests.support.server import TIMEOUT_S, Server, wait_for, write_mar

ASYNC = {"Prefer": "respond-async"}


class Job:
    def __init__(self, client, response):
        assert response.status_code == 202, response.text
        self.client, self.id, self.path = client, response.json()["id"], response.headers["location"]

    @classmethod
    def submit(cls, client, path, headers=None, **request):
        return cls(client, client.post(path, headers=ASYNC | (headers or {}), **request))

    def get(self, **params):
        response = self.client.get(self.path, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def ended(self):
        found = self.get(wait=TIMEOUT_S - 10)
        assert found["finished_at"], found
        return found

    def result(self):
        return self.client.get(f"{self.path}/result", params={"wait": TIMEOUT_S - 10})

    def answer(self):
        response = self.result()
        assert response.status_code == 200, response.text
        return response.json()


def submit(server, model, do="nothing", headers=None, **job):
    """For the faulty handler."""
    job = {key: value if isinstance(value, int | float) else str(value) for key, value in job.items()}
    return Job.submit(server.client, f"/predictions/{model}", headers, json={"do": do, **job})


def held_at(gate, server, model, **job):
    """A job that its handler has begun, and that goes on when `gate` is removed."""
    held = submit(server, model, "gate", gate=gate, **job)
    wait_for(gate.exists, "the job to begin")
    return held


def with_faulty_models(settings=None, **options):
    """A server whose store has the faulty handler as `once`, and as `again`, which may be repeated."""
    server = Server(settings, **options)
    write_mar(server.store / "once.mar", FAULTY, config={"isolation": "thread"})
    write_mar(server.store / "again.mar", FAULTY, config={"isolation": "thread", "splitFailedBatches": True})
    return server
