"""The side of a link that runs another process's jobs."""

from types import SimpleNamespace

from app.processes.forwarding import Forwarding, MovableJob
from workers import wire
from workers.errors import Preempted
from workers.messages import Request


def test_a_job_that_ends_while_it_is_submitted_is_answered():
    def submit(request, passed_by):
        job = MovableJob(request, lambda job: None)
        job.fail(Preempted())
        return job

    sent = []
    link = SimpleNamespace(handlers={}, send=lambda *message: sent.append(message))
    Forwarding(link, lambda key: SimpleNamespace(submit=submit))
    link.handlers[wire.JOB](7, "m/1.0#1", wire.pack_request(Request("id", [])), 0.0, 0)
    assert sent == [(wire.ERROR, 7, wire.pack_error(Preempted()), 0.0)]
