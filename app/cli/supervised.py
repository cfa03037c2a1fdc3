"""A server's process under the supervisor. Its arguments are the numbers that `main` takes."""

import os
import pickle
import signal
import socket
import sys

from app.hosting import sockets
from app.supervision.plan import ALIVE, HANDLED_SIGNALS, LEAVING, STOP_SIGNALS, ProcessSlot, read_plan
from workers import host


def main(index: int, plan_fd: int, supervisor_fd: int, lifeline: int) -> int:
    plan = read_plan(plan_fd)
    os.close(plan_fd)
    for descriptor in supervisor_fd, lifeline, plan.tally_fd:
        os.set_inheritable(descriptor, False)
    host.die_when_closed(lifeline, with_group=False)
    slot = ProcessSlot(index, socket.socket(fileno=supervisor_fd), plan.tally_fd)
    slot.supervisor.send(ALIVE)  # This raises if the supervisor went before that.
    sockets.inherit(plan.sockets)
    for signum in STOP_SIGNALS:  # Until there is a server to stop.
        signal.signal(signum, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: None)  # The supervisor decides what a closed terminal means.
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
        status: int = pickle.loads(plan.server)(slot)
    finally:
        slot.tell(LEAVING)
    return status


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
