"""The garbage collector while a process imports its libraries and loads a model."""

import contextlib
import gc
import os
from collections.abc import Iterator

LOADING_THRESHOLD = 200_000  # As in the server, where a thread's model loads.


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """The imports make a million lasting objects, and looking through those takes up to a fifth of a load.

    A handler keeps a threshold that it sets, and a process that is forked meanwhile has the usual one.
    """
    usual = gc.get_threshold()[0]

    def restore() -> None:
        if gc.get_threshold()[0] == LOADING_THRESHOLD:
            gc.set_threshold(usual)

    os.register_at_fork(after_in_child=restore)
    gc.set_threshold(LOADING_THRESHOLD)
    try:
        yield
    finally:
        restore()
