"""The entry for an engine. A request's JSON goes to it as it came, and so does its reply to the client."""

import asyncio
import io
from dataclasses import replace
from typing import Any, NamedTuple

from ts._rows import PAYLOAD_NAMES
from ts.context import Context
from workers.description import Description
from workers.errors import BadRequest, ClientLeft
from workers.failures import Failure
from workers.formats import codec, oip
from workers.handling import diagnosis
from workers.handling.engine import CHAT, COMPLETIONS, EMBEDDINGS, MODELS, RERANK, ROUTES, TASK_ROUTES
from workers.handling.engine.client import Client, Response
from workers.handling.engine.health import Health
from workers.handling.engine.process import EngineProcess
from workers.handling.headers import checked
from workers.handling.loop import event_loop
from workers.messages import Headers, Reply, Request
from workers.outcome import Channel, Fault, Remedy
from workers.spec import Command, ModelSpec

DEPARTURE_CHECK_S = 0.1
DEATH_REPORT_S = 0.5  # An engine's connections close a moment before we hear of its death.
BAD_GATEWAY = 502

_SENT_HEADERS = (b"traceparent", b"tracestate")  # No other may pass, since it could hold a client's key.
_RETURNED_HEADERS = (b"content-type", b"retry-after")
_EXAMPLES = {
    CHAT: {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16},
    EMBEDDINGS: {"input": "The keeper lit the lamp."},
    RERANK: {"query": "Who lit the lamp?", "documents": ["The keeper lit it.", "It rained."]},
}


class Asked(NamedTuple):
    route: str
    body: bytes | None
    headers: Headers


class EngineEntry:
    """Each call has one request. Its item is an `Asked`, unless the engine is not needed to answer."""

    def __init__(self, spec: ModelSpec, command: Command) -> None:
        """Returns once the engine is healthy."""
        self.target: Any = None
        self._spec, self._program = spec, command.program
        self._route = TASK_ROUTES[spec.task or ""]
        self._engine = EngineProcess(spec, command)
        self._client = Client(self._engine, command.key if command.uses("key") else "")
        self._health = Health(self._engine, self._client, spec.response_timeout_s)
        if death := event_loop().run_until_complete(self._health.wait_ready()):
            raise diagnosis.Diagnosed(death)

    async def watch(self) -> Fault:
        return await self._health.watch()

    def describe(self) -> Description:
        return Description(
            entry=f"the engine {self._program}",
            task=self._spec.task,
            reader="plain",
            batches=False,
            is_async=True,
            example=_EXAMPLES[self._route],
            example_is_made_up=True,
        )

    def decode(self, request: Request) -> Asked | Reply | Fault:
        if request.operation == "describe":
            return Reply(b"{}", codec.JSON)
        try:
            route, body = self._read(request)
        except BadRequest as error:
            return diagnosis.refusal_by(error)
        headers = [header for header in request.headers if header[0] in _SENT_HEADERS]
        headers.append((b"x-request-id", request.id.encode()))
        return Asked(route, body, [each for each in headers if each[1].decode("latin-1").isprintable()])

    def prepare(self, item: Any) -> Any:
        return item

    async def run(self, items: list[Any], context: Context, channel: Channel) -> list[Any]:
        (item,) = items
        if not isinstance(item, Asked):
            return items
        relay = asyncio.create_task(self._relay(item, channel))
        try:
            with self._health.counting_request():
                while not (await asyncio.wait([relay], timeout=DEPARTURE_CHECK_S))[0]:
                    if channel.departed():
                        return [Fault(Remedy.NONE, "The client left", status=ClientLeft.status)]
            return [relay.result()]
        finally:
            relay.cancel()

    def encode(self, result: Reply | Fault) -> Reply | Fault:
        return result

    def _read(self, request: Request) -> tuple[str, bytes | None]:
        """The engine's route, and the body for it. Raises BadRequest."""
        is_engine = f"Model {self._spec.name} is an engine with OpenAI's API"
        if request.operation == "explain":
            raise BadRequest(f"{is_engine}, and gives no explanations")
        if request.envelope not in (None, "body"):
            raise BadRequest(f"{is_engine}, and does not speak KServe's protocols; use /{self._route}")
        if request.path and request.path not in ROUTES:
            raise BadRequest(f"{is_engine}, and is passed only /{', /'.join(ROUTES)}", status=404)
        if other := next((field.name for field in request.fields if field.name not in PAYLOAD_NAMES), None):
            raise BadRequest(f"{is_engine}, and takes only a body of JSON; put {other!r:.80} into that")
        if request.path == MODELS:
            return MODELS, None
        body = oip.body_of(request)
        if not request.path and self._route == CHAT and "prompt" in codec.json_object(body):
            return COMPLETIONS, body
        return request.path or self._route, body

    async def _relay(self, asked: Asked, channel: Channel) -> Reply | Fault:
        try:
            async with self._client.ask(*asked) as response:
                reply, last = await self._read_reply(response, channel)
        except (OverflowError, ValueError) as error:
            return diagnosis.from_unsendable(error)
        except OSError as error:
            await self._raise_if_dead()
            message = f"the engine gave no whole reply: {error}"
            failure = Failure(kind="handler", type=type(error).__name__, message=message)
            return Fault(Remedy.NONE, "Prediction failed: the engine broke off", failure, BAD_GATEWAY)
        if response.ends_by_closing and not last.rstrip().endswith(b"[DONE]"):
            await self._raise_if_dead()
        return reply

    async def _read_reply(self, response: Response, channel: Channel) -> tuple[Reply, bytes]:
        """Send on a stream's pieces. Returns the reply that ends the request, and the last bytes read."""
        limit, headers = self._spec.max_response_size, response.headers
        kept = [(name.decode(), headers[name].decode()) for name in _RETURNED_HEADERS if name in headers]
        head = checked(Reply(b"", status=response.status), kept, limit)
        if streams := head.status < 300 and head.content_type.lower().startswith("text/event-stream"):
            head.headers.append((b"x-accel-buffering", b"no"))  # Or nginx would hold the events back.
        whole, last = io.BytesIO(), b""
        while data := await response.read():
            last = data
            if head.status < 500:  # A server whose model has died may go on answering with errors.
                self._health.note_answer()
            if streams:
                channel.send({0: Reply(data, head.content_type, head.status, head.headers, more=True)})
            elif whole.write(data) and whole.tell() > limit:
                raise OverflowError(f"the reply is larger than max_response_size ({limit} bytes)")
        return replace(head, body=whole.getvalue()), last

    async def _raise_if_dead(self) -> None:
        if (await asyncio.wait([self._engine.death], timeout=DEATH_REPORT_S))[0]:
            raise diagnosis.Diagnosed(self._engine.death.result())
