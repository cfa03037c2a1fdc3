"""Running a server under the supervisor, for the commands that have built its settings."""

import contextlib
import functools
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from app.config.address import Address
from app.config.listen import own_addresses
from app.config.settings import Settings, SettingsError
from app.hosting.logs import error_log_for
from app.hosting.sockets import bind, raise_open_file_limit
from app.hosting.tls import server_context
from app.supervision.plan import HANDLED_SIGNALS, TALLY_BYTES, Plan, ProcessSlot

S = TypeVar("S", bound=Settings)


def supervise(
    settings: S,
    serve: Callable[[S, ProcessSlot], int],
    *,
    files: Sequence[Path] = (),
    started_line: str = "",
    ready_fd: int | None = None,
) -> int:
    """Open the ports and become the supervisor, or return 1 after saying why not.

    Each server's process calls `serve`, which must pickle, with the settings and its slot. The other
    arguments are the plan's.
    """
    addresses = [Address.parse(settings.inference_address), *own_addresses(settings)]
    with contextlib.ExitStack() as stack:
        try:
            sockets = {str(address): stack.enter_context(bind(address)).fileno() for address in addresses}
            if any(address.scheme == "https" for address in addresses):
                server_context(settings)  # A mistake that the server found would come with a traceback.
        except SettingsError as error:
            print(error, file=sys.stderr)
            return 1
        file, tally = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))
        tally.write(bytes(TALLY_BYTES * settings.processes))
        plan = Plan(
            server=pickle.dumps(functools.partial(serve, settings)),
            sockets=sockets,
            processes=settings.processes,
            tally_fd=tally.fileno(),
            error_log=error_log_for(settings),
            shutdown_timeout_s=settings.shutdown_timeout,
            files=(*files, *(Path(address.path) for address in addresses if address.scheme == "unix")),
            started_line=started_line,
            ready_fd=ready_fd,
        )
        pickle.dump(plan, file)
        for descriptor in file.fileno(), tally.fileno(), *sockets.values():
            os.set_inheritable(descriptor, True)
        raise_open_file_limit()  # The supervisor holds two sockets for each pair of processes.
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
        # The process keeps its id and its locks, and sheds all that it has imported.
        command = [sys.executable, "-P", "-m", "app.supervision", str(file.fileno()), *sys.argv]
        return os.execv(sys.executable, command)
