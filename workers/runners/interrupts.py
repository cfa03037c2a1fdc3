"""Stop a thread by raising an exception in it, at a point where that is safe.

An exception that lands just after a library has taken a lock leaves the lock held, and the next thread that
needs it, such as the event loop, waits for ever. So we raise only while the thread is in the model's own
code, in a library that computes and shares nothing, or asleep on a condition.
"""

import ctypes
import linecache
import operator
import sys
import threading
from itertools import compress
from pathlib import Path
from types import FrameType

from ts._optimize.optimizer import OUR_HANDLERS
from workers.outcome import Interrupted

_COMPUTING = ("torch.", "torchvision.", "numpy.", "PIL.", "transformers.models.", *OUR_HANDLERS)
_set_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc
_position = operator.attrgetter("f_code", "f_lasti", "f_back")


def try_to_raise(thread_id: int, model_dir: Path) -> bool:
    """Raise Interrupted in the thread if it is at a safe point just now."""
    frame = sys._current_frames().get(thread_id)
    if frame is None:
        return False
    seen = _position(frame)
    if not _is_safe(frame, f"{model_dir}/"):
        return False
    # The thread may have moved on meanwhile. Looking again and raising must be one step, so this is a chain
    # of iterators that are all written in C: between its links the interpreter never gives up the GIL.
    frames = map(operator.methodcaller("get", thread_id, frame), map(operator.call, [sys._current_frames]))
    unmoved = map(seen.__eq__, map(_position, frames))
    return any(
        map(_set_exception, compress([ctypes.c_ulong(thread_id)], unmoved), [ctypes.py_object(Interrupted)])
    )


def withdraw(thread_id: int) -> None:
    """Take back an exception that has not been raised yet."""
    _set_exception(ctypes.c_ulong(thread_id), None)


def _is_safe(top: FrameType, own_folder: str) -> bool:
    frame: FrameType | None = top
    while frame is not None and frame.f_globals.get("__name__") != "workers.runners.thread":
        # A library that is cut short in its import is broken for every other model.
        if frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith(own_folder):
            return False
        frame = frame.f_back
    if top.f_code is threading.Condition.wait.__code__:  # Queues and events sleep here, inside a `try`.
        return "waiter.acquire(" in linecache.getline(top.f_code.co_filename, top.f_lineno or 0)
    module = f"{top.f_globals.get('__name__')}."
    return top.f_code.co_filename.startswith(own_folder) or module.startswith(_COMPUTING)
