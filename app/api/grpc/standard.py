"""gRPC's standard services, health checking and reflection. Every port has them, and they need no key.

grpcio-reflection would pin protobuf to its newest version, which tritonclient does not accept.
"""

import contextlib
from collections.abc import Collection
from typing import Any

import anyio

from app.api.grpc import schema
from app.api.grpc.calls import Method, Rpc, Service, answer_each
from app.api.grpc.errors import code_of, details_of
from app.api.grpc.schema import Fields, Message
from app.service.access import Access
from workers.errors import ServingError, Unavailable

WATCH_INTERVAL_S = 0.25  # Health is worked out on demand from many parts, so there is no event to wait on.
_REFLECTION = "grpc.reflection.v1.ServerReflection"


def health(served: Collection[str]) -> Service:
    """As Kubernetes and load balancers call it, for a port that has the services named in `served`."""

    def status_of(call: Rpc, name: str) -> str:
        if name == "liveness":
            return "NOT_SERVING" if call.server.health.why_not_live() else "SERVING"
        if name in ("", "readiness") or name in served:
            return "NOT_SERVING" if call.server.health.why_not_ready() else "SERVING"
        return "SERVICE_UNKNOWN"

    async def check(call: Rpc, request: Message) -> Fields:
        if (status := status_of(call, request.service)) == "SERVICE_UNKNOWN":
            known = ", ".join(["liveness", "readiness", *served])
            raise ServingError(f"This port has no service {request.service}; it has {known}", status=404)
        return {"status": status}

    async def watch(call: Rpc, request: Message) -> None:
        sent = ""
        while True:
            if (status := status_of(call, request.service)) != sent:
                await call.send({"status": (sent := status)})
            if call.closing.is_set():
                raise Unavailable("The server is shutting down")
            with anyio.move_on_after(WATCH_INTERVAL_S):
                await call.closing.wait()

    return Service(
        "grpc.health.v1.Health", {"Check": Method(check, Access.OPEN), "Watch": Method(watch, Access.OPEN)}
    )


def reflection(served: Collection[str]) -> Service:
    """It tells only the schema, so that grpcurl and its like need no .proto files."""

    async def answer(call: Rpc, request: Message, request_id: str) -> None:
        await call.send({"original_request": request, **_look_up(request, [*served, _REFLECTION])})

    async def converse(call: Rpc) -> None:
        await answer_each(call, lambda request: "", answer, _refusal)

    methods = {"ServerReflectionInfo": Method(converse, Access.OPEN)}
    return Service(_REFLECTION, methods, aliases=("grpc.reflection.v1alpha.ServerReflection",))


def _look_up(request: Message, services: list[str]) -> Fields:
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": name} for name in services]}}
        case "all_extension_numbers_of_type":  # No message has any.
            return {
                "all_extension_numbers_response": {"base_type_name": request.all_extension_numbers_of_type}
            }
    file = _file_named(request.file_by_filename, request.file_containing_symbol)
    files = [each.serialized_pb for each in (file, *file.dependencies)]
    return {"file_descriptor_response": {"file_descriptor_proto": files}}


def _file_named(name: str, symbol: str) -> Any:
    with contextlib.suppress(KeyError):
        return schema.pool.FindFileByName(name) if name else schema.pool.FindFileContainingSymbol(symbol)
    with contextlib.suppress(KeyError):  # To the pool a method is no symbol.
        return schema.pool.FindMethodByName(symbol).containing_service.file
    raise ServingError(f"The schema has no {name or symbol!r:.200}", status=404)


def _refusal(request: Message | None, error: ServingError) -> Fields:
    found = {"error_code": code_of(error).value[0], "error_message": details_of(error)}
    return {"original_request": request, "error_response": found}
