"""Keeps one worker within its share of the CPU."""

from workers.handling.modules import imported


class TorchThreads:
    """Belongs to the thread that runs the handler, since torch keeps the count for each thread."""

    def __init__(self) -> None:
        self._applied = 0
        self._handler_decides = False

    def apply(self, threads: int) -> None:
        """Does nothing until torch has been imported, so a handler that needs none never pays for it."""
        if threads == self._applied or self._handler_decides:
            return
        if (torch := imported("torch")) is None:
            return
        # Reading first also matters: without it, the count that we set would not be this thread's own.
        found = torch.get_num_threads()
        if self._applied and found != self._applied:
            self._handler_decides = True
        else:
            torch.set_num_threads(threads)
            self._applied = threads
