"""Running the server in this process, for the commands that have built its settings."""

import signal
import sys
from collections.abc import Callable
from types import FrameType

from starlette.types import ASGIApp

from app.config.address import Address
from app.config.settings import Settings, SettingsError
from app.hosting.listeners import Listener, bind, own_addresses
from app.hosting.tls import server_context

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(settings: Settings, on_open: Callable[[], None] = lambda: None, *, app: ASGIApp | None = None) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit status. `on_open` runs once every port is open."""
    for signum in _SIGNALS:  # Until there is a server to stop. A container's first process has no default.
        signal.signal(signum, lambda *_: sys.exit(0))
    try:
        return _serve(settings, on_open, app)
    except SettingsError as error:
        print(error, file=sys.stderr)
        return 1


def _serve(settings: Settings, on_open: Callable[[], None], app: ASGIApp | None) -> int:
    from app.main import create_app

    address = Address.parse(settings.inference_address)
    with bind(address) as sock:
        # The lifespan opens these for good. A mistake found there would come with a traceback.
        for other in own_addresses(settings):
            with bind(other):
                if other.scheme == "https":
                    server_context(settings)
        listener = Listener(app or create_app(settings), address, settings, lifespan=True, on_open=on_open)

        def stop(signum: int, _frame: FrameType | None) -> None:
            listener.force_exit = listener.should_exit and signum == signal.SIGINT  # A second Ctrl+C.
            listener.should_exit = True

        for signum in _SIGNALS:
            signal.signal(signum, stop)
        listener.run([sock])
    return 0 if listener.started else 1
