"""TorchServe's management service. The work is in `app.service.management`."""

from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from app.api.grpc.calls import Method, Rpc, Service, model_in
from app.api.grpc.schema import Fields, Message
from app.service import management
from app.service.access import Access
from app.service.management import Page, Registration, Scaling
from workers.errors import BadRequest
from workers.formats import codec


async def list_models(call: Rpc, request: Message) -> Fields:
    page = Page.parse(_given(request))
    return _document(await management.list_models(call.server.registry, page, secrets=_may_see_secrets(call)))


async def describe_model(call: Rpc, request: Message) -> Fields:
    documents = await management.describe(
        call.server.registry,
        *model_in(request),
        customized=request.customized,
        secrets=_may_see_secrets(call),
    )
    return _document(documents)


async def register_model(call: Rpc, request: Message) -> Fields:
    management.check_model_api(call.server.registry)
    _refuse_unknown_fields(request)
    asked = Registration.parse({**_given(request), "synchronous": request.synchronous})
    return {"msg": (await management.register(call.server.registry, asked)).sentence}


async def scale_model(call: Rpc, request: Message) -> Fields:
    _refuse_unknown_fields(request)
    # Zero and unset look alike. A client that names only a maximum wants workers, as in TorchServe.
    asked = Scaling.parse({"min_worker": 1 if request.max_worker else 0, **_given(request)})
    return {"msg": (await management.scale(call.server.registry, *model_in(request), asked)).sentence}


async def set_default_version(call: Rpc, request: Message) -> Fields:
    _refuse_unknown_fields(request)
    name, version = model_in(request)
    if version is None:
        raise BadRequest("The request names no model_version")
    return {"msg": (await management.set_default(call.server.registry, name, version)).sentence}


async def unregister_model(call: Rpc, request: Message) -> Fields:
    management.check_model_api(call.server.registry)
    _refuse_unknown_fields(request)
    return {"msg": (await management.unregister(call.server.registry, *model_in(request))).sentence}


def _refuse_unknown_fields(request: Message) -> None:
    """Protobuf skips them, and the change would go ahead without what they ask for."""
    if unknown := UnknownFieldSet(request):
        raise BadRequest(f"{request.DESCRIPTOR.name} has no field number {unknown[0].field_number}")


def _given(request: Message) -> dict[str, Any]:
    """The fields that are not zero or empty."""
    return {field.name: value for field, value in request.ListFields()}


def _may_see_secrets(call: Rpc) -> bool:
    return call.server.keys.allows(Access.TRACEBACKS, call.authorization)


def _document(value: Any) -> Fields:
    return {"msg": codec.dumps(value).decode()}


service = Service(
    "org.pytorch.serve.grpc.management.ManagementAPIsService",
    {
        "ListModels": Method(list_models, Access.READ),
        "DescribeModel": Method(describe_model, Access.READ),
        "RegisterModel": Method(register_model, Access.CHANGE),
        "ScaleWorker": Method(scale_model, Access.CHANGE),
        "SetDefault": Method(set_default_version, Access.CHANGE),
        "UnregisterModel": Method(unregister_model, Access.CHANGE),
    },
)
