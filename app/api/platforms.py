"""The routes that hosting platforms call."""

from starlette.requests import Request
from starlette.responses import Response

from app.api.bodies import read_fields
from app.api.inference import METHODS, predict, run_model
from app.api.routing import Endpoint, Surface, server_of
from app.keys import Access
from workers.errors import BadRequest


async def invoke(request: Request) -> Response:
    """Run the model that `model_name` names, or else the only one loaded at start-up, as SageMaker does."""
    fields = await read_fields(request)
    name = request.query_params.get("model_name")
    if name is None:
        registry = server_of(request).registry
        await registry.wait_started()
        names = {model.name for model in registry.models() if model.pool.at_startup}
        if len(names) != 1:
            names = {field.data.decode(errors="replace") for field in fields if field.name == "model_name"}
        if len(names) != 1:
            raise BadRequest(
                "The parameter model_name is needed unless just one model was loaded at start-up"
            )
        (name,) = names
    return await run_model(request, fields, name)


routes = [
    Endpoint(path, handler, methods=METHODS, surface=Surface.INFERENCE, access=Access.PREDICT)
    for path, handler in [("/invocations", invoke), ("/models/{model_name}/invoke", predict)]
]
