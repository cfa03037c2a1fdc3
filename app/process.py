"""What a server needs of its own process, whichever host started it."""

import contextlib
import gc
import resource
import signal

import uvicorn

from app.config.settings import SettingsError

_DEFAULT_THRESHOLDS = (700, 2000)  # Up to Python 3.12, and since. Any other is the user's choice.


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


def calm_the_collector() -> None:
    """The requests in flight alone pass the default threshold.

    They would then age into the oldest generation, and have it all scanned, torch too, many times a second.
    """
    if gc.get_threshold()[0] in _DEFAULT_THRESHOLDS:
        gc.set_threshold(20_000)
