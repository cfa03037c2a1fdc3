"""A client for a handler's unit tests. It runs the real server inside the test, with no port.

def test_it_counts():
    with Client("mymodel") as client:
        assert client.predict(text="two words") == {"words": 2}
"""

import contextlib
import os
import tempfile
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio.from_thread
import anyio.to_thread
import httpx

from app.api.jobs import perform
from app.api.table import ROUTES
from app.cli.replay.sending import send_batch
from app.config.settings import THROWAWAY, ModelSettings, Settings
from app.main import create_app
from app.server import Server
from app.service.calls import Calls, ModelCall
from app.service.predictions import new_request_id
from app.sources.urls import is_path
from relight import HTTPError
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.handling.native import results
from workers.handling.native.calls import fields_of
from workers.messages import Field, InSequence, Reply, Request

__all__ = ["Client", "Field", "InSequence", "LoadError", "Request"]

Target = str | os.PathLike[str]
StandIn = Callable[[Any], Any]


class LoadError(Exception):
    """A model did not load. The message has the cause and the traceback."""


class Client:
    """Serves `target`: a model's folder, a handler's file or an archive. Raises LoadError.

    `models` names those that it calls. Each is a target too, or a function that stands in for it: that
    gets the request's body, and returns, yields or raises. `options` are the model's settings, and
    `settings` the server's.
    """

    def __init__(
        self,
        target: Target,
        *,
        models: Mapping[str, Target | StandIn] | None = None,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        others = dict(models or {})
        stand_ins = {name: each for name, each in others.items() if callable(each)}
        declared = [_declared(each, name=name) for name, each in others.items() if not callable(each)]
        stack = contextlib.ExitStack()
        self.close = weakref.finalize(self, stack.close)
        try:
            state = stack.enter_context(tempfile.TemporaryDirectory(prefix="relight-"))
            ours = {"state_dir": Path(state), **THROWAWAY}
            whole = Settings.model_validate({"load_models": [], **(settings or {}), **ours})
            self._portal = portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
            self._server = stack.enter_context(portal.wrap_async_context_manager(_running(whole, stand_ins)))
            for each in [*declared, _declared(target, **options)]:
                self.name = portal.call(self._load, each)
        except BaseException:
            self.close()  # Not `with`, which would send the error through the server's task groups.
            raise
        app = create_app(whole)
        app.state.server = self._server
        self._http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def predict(self, body: Any = None, /, **fields: Any) -> Any:
        """The decoded answer, as `relight.model(...).predict` gives it. Raises HTTPError."""
        with self._errors() as (pool, request):
            request.fields = fields_of(body, fields)
            reply = _checked(self._portal.call(self._server.predictions.whole, pool, request))
        return results.decode(reply.body, reply.content_type)

    def stream(self, body: Any = None, /, **fields: Any) -> Iterator[Any]:
        """The decoded pieces, as they come. Raises HTTPError."""
        with self._errors() as (pool, request):
            request.fields = fields_of(body, fields)
            job, reply = self._portal.call(self._server.predictions.submit, pool, request)
            try:
                yield from results.decode_piece(_checked(reply).body, reply.content_type)
                while reply.more:
                    reply = self._portal.call(job.next_reply)
                    yield from results.decode_piece(reply.body, reply.content_type)
            finally:
                if self.close.alive:
                    self._portal.call(job.abandon)

    def send(self, *requests: Request) -> list[httpx.Response]:
        """Send these as one batch, in this order. If it fails, each gets a 500 with the whole cause."""
        pool = self._server.registry.get(self.name, None).pool
        result = self._portal.call(send_batch, pool, requests)
        if failure := result.failure:
            return [httpx.Response(500, text=f"{failure.summary}\n{failure.traceback}") for _ in requests]
        return [
            httpx.Response(
                reply.status,
                content=reply.body,
                headers=[(b"content-type", reply.content_type.encode()), *reply.headers],
            )
            for reply in result.replies
        ]

    def post(self, path: str = "", **options: Any) -> httpx.Response:
        """An HTTP request, by default to this model. It takes httpx's `json`, `files`, `params` and so on."""
        return self._portal.call(partial(self._http.post, path or f"/predictions/{self.name}", **options))

    def get(self, path: str = "", **options: Any) -> httpx.Response:
        return self._portal.call(partial(self._http.get, path or f"/predictions/{self.name}", **options))

    async def _load(self, declared: ModelSettings) -> str:
        try:
            return (await self._server.registry.register(declared, initial_workers=1, from_api=False)).name
        except ServingError as error:
            traceback = error.failure.traceback if isinstance(error, LoadFailed) else ""
            raise LoadError(f"{error.message}\n{traceback}".strip()) from None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[tuple[Any, Request]]:
        """A client never hears a traceback, but a test should."""
        pool = self._server.registry.get(self.name, None).pool
        earlier = list(pool.failures)
        try:
            yield pool, Request(new_request_id(), [])
        except ServingError as error:
            refusal = HTTPError(
                error.status, error.message, {n.decode(): v.decode() for n, v in error.headers}
            )
            for failure in list(pool.failures):
                if failure not in earlier:
                    refusal.add_note(failure.traceback or failure.summary)
            raise refusal from None


class _WithStandIns(Calls):
    stand_ins: Mapping[str, StandIn]

    async def replies(self, call: ModelCall) -> AsyncGenerator[Reply, None]:
        if call.name not in self.stand_ins:
            async with contextlib.aclosing(super().replies(call)) as replies:
                async for reply in replies:
                    yield reply
        else:
            for reply in await anyio.to_thread.run_sync(_stand_in, self.stand_ins[call.name], call):
                yield reply


def _stand_in(function: StandIn, call: ModelCall) -> list[Reply]:
    body = call.request.fields[0]
    try:
        answer = function(results.decode(body.data, body.content_type))
        if not isinstance(answer, Iterator):
            return [Reply(*results.encode(answer))]
        pieces = [Reply(*results.frame(piece, "", ""), more=True) for piece in answer] + [Reply(b"")]
    except HTTPError as error:
        raise ServingError(error.message, status=error.status) from None
    except Exception as error:
        raise ServingError(f"Its stand-in raised {error!r}") from None
    return pieces if call.streamed else [Reply(b"".join(p.body for p in pieces), pieces[0].content_type)]


@contextlib.asynccontextmanager
async def _running(settings: Settings, stand_ins: Mapping[str, StandIn]) -> AsyncIterator[Server]:
    """This is not the app's lifespan, which would take over the test's logging and signals."""
    server = Server(settings)
    server.calls = calls = _WithStandIns(server.predictions, server.manager, settings.max_request_size)
    calls.stand_ins = stand_ins
    async with server.running(), server.running_jobs(partial(perform, server, ROUTES)):
        yield server


def _declared(target: Any, **options: Any) -> ModelSettings:
    path = os.fspath(target)
    if path.partition(":")[0].endswith(".py"):
        return ModelSettings(handler=os.path.abspath(path), **options)
    return ModelSettings(url=os.path.abspath(path) if is_path(path) else path, **options)


def _checked(reply: Reply) -> Reply:
    if reply.status >= 400:
        raise HTTPError(reply.status, reply.body.decode(errors="replace"))
    return reply
