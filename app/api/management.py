"""The management API over HTTP: TorchServe's, and splits. Most of the work is in `app.service.management`."""

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from app.config.split import Split
from app.config.validate import first_problem
from app.http.parameters import body_only, may_see_secrets, model_in, query_and_body, query_only
from app.http.responses import json_response
from app.http.routing import server_of
from app.registry.traffic import set_split
from app.service import management
from app.service.management import Arguments, Inquiry, Page, Registration, Removal, Renewal, Scaling, Target
from app.service.rollouts import report
from workers.errors import BadRequest


async def list_models(request: Request) -> Response:
    """List the models by name, each with its default version's URL."""
    page = Page.parse(request.query_params)
    registry = server_of(request).registry
    return json_response(await management.list_models(registry, page, secrets=may_see_secrets(request)))


async def describe_model(request: Request) -> Response:
    """Describe a model's settings, workers and last failures. The version `all` gives every version."""
    documents = await management.describe(
        server_of(request).registry,
        *model_in(request),
        customized=Inquiry.parse(request.query_params).customized,
        secrets=may_see_secrets(request),
    )
    return json_response(documents)


async def register_model(request: Request) -> Response:
    """Register an archive. The parameters come from the query or a JSON body."""
    registry = server_of(request).registry
    management.check_model_api(registry)
    asked = Registration.parse(await query_and_body(request))
    return _respond(await management.register(registry, asked))


async def scale_model(request: Request) -> Response:
    """Set a model's number of workers. This also retries a model that failed to load."""
    asked = Scaling.parse(await query_only(request))
    return _respond(await management.scale(server_of(request).registry, *model_in(request), asked))


async def set_default_version(request: Request) -> Response:
    """Choose the version that answers requests which name none."""
    name, version = request.path_params["model_name"], request.path_params["model_version"]
    Target.parse(await query_only(request)).version_of(name, version)
    return _respond(await management.set_default(server_of(request).registry, name, version))


async def unregister_model(request: Request) -> Response:
    """Unregister a model, and wait for the requests that it has accepted."""
    name, version = model_in(request)
    version = Removal.parse(await query_only(request)).version_of(name, version)
    return _respond(await management.unregister(server_of(request).registry, name, version))


async def renew_token(request: Request) -> Response:
    """Replace the inference or management key in key_file.json. Needs the API key."""
    asked = Renewal.parse(await query_only(request))
    # On the event loop, so that two renewals cannot cross; the file is a few hundred bytes.
    server_of(request).keys.renew(asked.type)
    return Response()


async def describe_traffic(request: Request) -> Response:
    """A model's split, with each version's real share and errors, its shadow's differences, and rollbacks."""
    server, name = server_of(request), request.path_params["model_name"]
    await management.wait_briefly_for_startup(server.registry)
    return json_response(report.of_model(server.predictions.rollouts, name, secrets=may_see_secrets(request)))


async def split_traffic(request: Request) -> Response:
    """Share the requests that name no version by weight, or copy them to a shadow, or both."""
    registry, name = server_of(request).registry, request.path_params["model_name"]
    asked = await body_only(request)
    for key in report.REPORTED:  # A script may put back what it got.
        asked.pop(key, None)
    try:
        split = Split.model_validate(asked)
    except ValidationError as error:
        problem = first_problem(error).replace("Value error, ", "")[:500]
        raise BadRequest(f'{problem}. A split is like {{"weights": {{"1.0": 90, "2.0": 10}}}}') from None
    await set_split(registry, name, split)
    return json_response(report.settings_of(registry, name))


async def end_split(request: Request) -> Response:
    """Send every request that names no version to the default version again, with no copies."""
    registry, name = server_of(request).registry, request.path_params["model_name"]
    Arguments.parse(await query_only(request))
    await set_split(registry, name, None)
    if not registry.listed_versions(name):  # A configured split may be of a model that is not there.
        return json_response({"weights": {}})
    return json_response(report.settings_of(registry, name))


def _respond(confirmation: management.Confirmation) -> Response:
    return json_response({"status": confirmation.sentence}, 200 if confirmation.finished else 202)
