"""One request on its way through a workflow. Each node is an ordinary job in its model's pool."""

import base64
import time
from dataclasses import replace
from typing import Any

from anyio.abc import TaskGroup

from app.service.concurrency import failing_together, off_loop_if_large
from app.service.predictions import Predictions
from app.tracing.records import RequestRecord, current_record
from app.workflows.spec import Node
from app.workflows.workflow import Workflow
from workers import clock
from workers.errors import QueueFull, ServingError, TimedOut, TooLarge, Unavailable
from workers.formats import codec
from workers.hub import cut_headers
from workers.messages import Field, Reply, Request
from workers.pools.pool import Pool, Status

MAX_QUOTED_BYTES = 1000  # Of the body that a node sent with an error status.


class Run:
    def __init__(self, workflow: Workflow, request: Request, predictions: Predictions) -> None:
        self.durations_s: dict[str, float] = {}  # By node, over all its attempts.
        self._workflow = workflow
        self._nodes = workflow.spec.nodes
        self._request = request
        self._predictions = predictions
        self._outputs: dict[str, Reply] = {}
        # A request that another process has passed on has no record here, but it has its headers.
        self._low_priority = (current_record.get() or RequestRecord("", "", request.headers)).low_priority

    async def result(self) -> Reply:
        """The leaves' output. The first node to fail abandons the others."""
        with self._workflow.in_use():
            async with failing_together() as tasks:
                tasks.start_soon(self._run_node, self._workflow.spec.start, tasks)
        leaves = {name: self._outputs[name] for name in self._workflow.spec.leaves}
        joined = await off_loop_if_large(sum(len(reply.body) for reply in leaves.values()), _joined, leaves)
        return replace(joined, headers=cut_headers(self._outputs.values()))

    async def _run_node(self, node: Node, tasks: TaskGroup) -> None:
        started = time.monotonic()
        self._outputs[node.name] = await self._with_retries(node)
        self.durations_s[node.name] = time.monotonic() - started
        for child in map(self._nodes.__getitem__, node.children):
            if all(parent in self._outputs for parent in child.parents):
                tasks.start_soon(self._run_node, child, tasks)

    async def _with_retries(self, node: Node) -> Reply:
        pool, request = self._workflow.models[node.name].pool, self._request_for(node)
        # A stateful model may have acted on the attempt that failed.
        allowed = 1 if pool.spec.sequence_batching else 1 + node.options.retry_attempts
        attempts = 1
        while True:
            record = RequestRecord("node", node.name, [], request.id)
            record.parent, record.low_priority = current_record.get(), self._low_priority
            try:
                with self._predictions.recording(record):
                    return await self._attempt(pool, request, node.options.timeout_ms)
            except ServingError as error:
                # Asking again at once would not change a deliberate refusal, or empty a full queue.
                if attempts == allowed or error.status < 500 or isinstance(error, Unavailable):
                    raise _node_failed(node.name, error, attempts) from None
            attempts += 1
            # Handlers key their state by id, and the abandoned attempt may still be running.
            request = replace(request, id=f"{self._request.id}-{attempts}")

    def _request_for(self, node: Node) -> Request:
        if not node.parents:
            return self._request
        names = node.parents if len(node.parents) > 1 else ("body",)
        outputs = (self._outputs[parent].body for parent in node.parents)
        return replace(self._request, fields=[Field(*pair) for pair in zip(names, outputs, strict=True)])

    async def _attempt(self, pool: Pool, request: Request, timeout_ms: int) -> Reply:
        with clock.move_on_after(timeout_ms / 1000):
            try:
                return _as_input(await self._predictions.whole(pool, request))
            except TooLarge:
                limit = pool.spec.max_response_size
                raise ServingError(f"Its stream is longer than max_response_size ({limit} bytes)") from None
        why = "; its model is still loading" if pool.status is Status.LOADING else ""
        raise TimedOut(f"No answer within timeout-ms ({timeout_ms}){why} (request {request.id})")


def _node_failed(node: str, cause: ServingError, attempts: int) -> ServingError:
    """TorchServe answers 500 whatever happened. A refusal, an overload and a timeout stay what they are."""
    tries = f" after {attempts} attempts" if attempts > 1 else ""
    message = f"Error executing {node}{tries}: {cause.message}"
    for kind in QueueFull, Unavailable, TimedOut:  # Retry-After and the pacing of refusals go by class.
        if isinstance(cause, kind):
            return kind(message)
    error = ServingError(message)
    if cause.status < 500:
        error.status, error.wire_type = cause.status, cause.wire_type
    return error


def _as_input(reply: Reply) -> Reply:
    if reply.status >= 400:  # The body describes the error, and is no input for the next node.
        text = reply.body[:MAX_QUOTED_BYTES].decode(errors="replace")
        raise ServingError(f"It answered {reply.status}: {text}", status=reply.status)
    return reply


def _joined(leaves: dict[str, Reply]) -> Reply:
    if len(leaves) == 1:
        return _labelled(*leaves.values())
    return Reply(codec.dumps({name: _as_json(reply) for name, reply in leaves.items()}), "application/json")


def _labelled(reply: Reply) -> Reply:
    """TorchServe labels every leaf as JSON. Its clients keep that label wherever it is true."""
    if reply.content_type not in ("", codec.LOOSE_JSON):
        return Reply(reply.body, reply.content_type)
    return Reply(reply.body, codec.JSON if codec.is_json(reply.body) else "")


def _as_json(reply: Reply) -> Any:
    """Handlers often return `json.dumps(...)`. But the label "7" is text, not a number."""
    if reply.content_type.startswith("application/json") or reply.body.lstrip().startswith((b"{", b"[")):
        try:
            return codec.loads_in_turns(reply.body)
        except (ValueError, RecursionError):
            pass
    try:
        return reply.body.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(reply.body).decode()}
