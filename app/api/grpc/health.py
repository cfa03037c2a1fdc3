"""gRPC's standard health checking, as Kubernetes and load balancers call it. It never needs a key."""

from collections.abc import Collection

import anyio

from app.api.grpc.calls import Method, Rpc, Service
from app.api.grpc.schema import Fields, Message
from app.service.access import Access
from workers.errors import ServingError, Unavailable

WATCH_INTERVAL_S = 0.25  # Health is worked out on demand from many parts, so there is no event to wait on.


def service(served: Collection[str]) -> Service:
    """For a port that has the services named in `served`."""

    def status_of(call: Rpc, name: str) -> str:
        health = call.server.health
        if name == "liveness":
            return "NOT_SERVING" if health.why_not_live() else "SERVING"
        if name in ("", "readiness") or name in served:
            return "NOT_SERVING" if health.why_not_ready() else "SERVING"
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
