"""The ASGI app, as in `uvicorn app.main:app`. Importing it starts nothing."""

import contextlib
from collections.abc import AsyncIterator

from starlette.applications import Starlette

from app.api.grpc import grpc_listeners
from app.api.table import ROUTES
from app.config.load import load_settings
from app.config.settings import Settings
from app.hosting.listeners import extra_listeners
from app.hosting.logs import configure_logging
from app.hosting.process import raise_open_file_limit, require_one_process
from app.hosting.shutdown import draining_on_signals
from app.http.gateway import Gateway
from app.http.on_uvicorn.heads import limit_heads
from app.http.on_uvicorn.upgrades import decline_upgrades
from app.http.routing import no_route
from app.server import Server


def create_app(settings: Settings | None = None) -> Starlette:
    """Without `settings`, they are read from the environment and its TOML file when the app starts."""

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        chosen = settings or load_settings()
        configure_logging(chosen)
        require_one_process()
        raise_open_file_limit()
        decline_upgrades()
        limit_heads(chosen.upload_timeout)
        app.state.server = server = Server(chosen)
        async with server.running(), grpc_listeners(server), extra_listeners(app, chosen):
            with draining_on_signals(server):
                yield

    app = Starlette(routes=ROUTES, lifespan=lifespan)
    app.router.redirect_slashes = False
    app.router.default = no_route
    # The gateway renders every error, so Starlette's two layers for that would only cost time.
    app.middleware_stack = Gateway(app.router)
    return app


app = create_app()
