"""The routes that split a model's traffic between its versions."""

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from app.config.traffic import Split
from app.config.validate import first_problem
from app.http.parameters import body_only, query_only
from app.http.responses import json_response
from app.http.routing import server_of
from app.registry.traffic import set_split
from app.service.management import Arguments, wait_briefly_for_startup
from workers.errors import BadRequest


async def describe_traffic(request: Request) -> Response:
    """How the requests that name no version are shared between a model's versions."""
    registry, name = server_of(request).registry, request.path_params["model_name"]
    await wait_briefly_for_startup(registry)
    default, split = registry.get(name), registry.traffic.get(name)
    weights = (split and split.weights) or {default.version: 100}
    document = {"weights": {each: weight if weight % 1 else int(weight) for each, weight in weights.items()}}
    return json_response(document | ({"shadow": split.shadow} if split and split.shadow else {}))


async def split_traffic(request: Request) -> Response:
    """Share the requests that name no version by weight, or copy them to a shadow, or both."""
    try:
        split = Split.model_validate(await body_only(request))
    except ValidationError as error:
        problem = first_problem(error).replace("Value error, ", "")[:500]
        raise BadRequest(f'{problem}. A split is like {{"weights": {{"1.0": 90, "2.0": 10}}}}') from None
    await set_split(server_of(request).registry, request.path_params["model_name"], split)
    return await describe_traffic(request)


async def end_split(request: Request) -> Response:
    """Send every request that names no version to the default version again, with no copies."""
    registry, name = server_of(request).registry, request.path_params["model_name"]
    Arguments.parse(await query_only(request))
    await set_split(registry, name, None)
    # A configured split may be of a model that is not there.
    return (
        await describe_traffic(request) if registry.listed_versions(name) else json_response({"weights": {}})
    )
