"""What a server needs of its own process, whichever host started it."""

import contextlib
import gc
import resource
import signal

import anyio
import uvicorn

from app.config.settings import SettingsError

_DEFAULT_THRESHOLDS = (700, 2000)  # Up to Python 3.12, and since. Any other is the user's choice.
_BACKSTOP = 200_000
_COLLECT_EVERY_S = 0.5


def require_one_process() -> None:
    """`uvicorn --workers N` would make N servers behind one port, and a management call would reach one."""
    host = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(host, uvicorn.Server) and host.config.workers > 1:
        raise SettingsError(
            f"uvicorn was asked for {host.config.workers} processes (by --workers or WEB_CONCURRENCY), and "
            "each would have models and keys of its own. Pass --workers 1. To use more cores, raise "
            "default_workers_per_model, with isolation = process"
        )


def raise_open_file_limit() -> None:
    """Each connection takes a descriptor, and each child several. A Mac starts us with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65_536, 10_240):  # macOS has a ceiling of its own, below an unlimited `hard`.
        if 0 <= soft < wanted <= 65_536:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return


async def pace_the_collector() -> None:
    """Let the garbage collector run by its own rules, but at most a few times a second.

    The requests in flight alone pass its threshold. Unpaced, it would age them into the oldest generation and
    scan all of that, torch too, many times a second. A higher threshold alone would let a handler's cycles,
    which may hold tensors, pile up for thousands of requests.
    """
    usual = gc.get_threshold()[0]
    if usual not in _DEFAULT_THRESHOLDS:
        return
    try:
        while True:
            gc.set_threshold(_BACKSTOP)
            await anyio.sleep(_COLLECT_EVERY_S)
            gc.set_threshold(usual)
            await anyio.lowlevel.checkpoint()  # It allocates, which sets off any collection that is due.
    finally:
        gc.set_threshold(usual)
