"""TorchServe's workflow API over HTTP. The work is in `app.workflows`."""

from starlette.requests import Request
from starlette.responses import Response

from app.config.settings import WorkflowSettings
from app.http.bodies import read_fields
from app.http.disconnects import unless_client_leaves
from app.http.inputs import fit_fields
from app.http.parameters import may_see_secrets, query_and_body, query_only
from app.http.responses import json_response
from app.http.routing import server_of
from app.service import management
from app.service.documents import Document, describe_causes, describe_url
from app.service.management import ArchiveArguments, Page
from app.workflows.registry import DEFAULT_BATCH_DELAY_MS
from app.workflows.run import Run
from app.workflows.workflow import Workflow
from workers import messages


class WorkflowRegistration(ArchiveArguments):
    workflow_name: str = ""


async def predict(request: Request) -> Response:
    """Run a workflow on the request's body."""
    server, fields = server_of(request), await read_fields(request)
    workflow = await server.workflows.find(request.path_params["workflow_name"])
    scope = request.scope
    with workflow.in_use():
        fields = await fit_fields(request, fields, workflow.models[workflow.spec.start.name].pool)
        asked = messages.Request(scope["relight.id"], fields, scope["headers"])
        run = Run(workflow, asked, server.predictions)
        reply = await unless_client_leaves(request.receive, run.result())
    timing = ", ".join(f"{node};dur={seconds * 1000:.2f}" for node, seconds in run.durations_s.items())
    response = Response(reply.body, headers={"server-timing": timing})
    if reply.content_type:
        response.raw_headers.append((b"content-type", reply.content_type.encode()))
    response.raw_headers += reply.headers
    return response


async def list_workflows(request: Request) -> Response:
    """List the workflows by name."""
    page, server = Page.parse(request.query_params), server_of(request)
    await management.wait_briefly_for_startup(server.registry)
    shown, more = page.of(sorted(server.workflows.listed.values(), key=lambda workflow: workflow.name))
    errors = describe_causes(server.workflows.startup_errors, may_see_secrets(request))
    return json_response(
        {
            **more,
            "workflows": [_summary(workflow, request) for workflow in shown],
            **({"startupErrors": errors} if errors else {}),
        }
    )


async def describe_workflow(request: Request) -> Response:
    """Describe a workflow's graph, and the model behind each node."""
    workflow = await server_of(request).workflows.find(request.path_params["workflow_name"])
    nodes, defaults = workflow.spec.nodes.values(), workflow.spec.defaults
    edges = ", ".join(f"{node.name}=[{', '.join(node.children)}]" for node in nodes if node.children)
    delay_ms = defaults.max_batch_delay
    document = {
        **_summary(workflow, request),
        "minWorkers": defaults.min_workers,
        "maxWorkers": defaults.max_workers,
        "batchSize": defaults.batch_size or 1,
        "maxBatchDelay": DEFAULT_BATCH_DELAY_MS if delay_ms is None else delay_ms,
        "workflowDag": f"{{{edges}}}",
        "nodes": [
            {
                "name": node.name,
                "kind": "model" if node.url else "function",
                "modelName": workflow.models[node.name].name,
                "status": workflow.models[node.name].pool.status.name,
                "children": node.children,
                "timeoutMs": node.options.timeout_ms,
                "retryAttempts": node.options.retry_attempts,
            }
            for node in nodes
        ],
    }
    return json_response([document])


async def register_workflow(request: Request) -> Response:
    """Register a workflow archive, and wait for its nodes. Parameters come from the query or a JSON body."""
    server = server_of(request)
    management.check_model_api(server.registry)
    asked = WorkflowRegistration.parse(await query_and_body(request))
    declared = WorkflowSettings(
        name=asked.workflow_name,
        url=asked.url,
        response_timeout=asked.response_timeout or None,
        startup_timeout=asked.startup_timeout or None,
    )
    workflow = await server.workflows.register(declared)
    return json_response({"status": f"Workflow {workflow.name} has been registered and scaled successfully."})


async def unregister_workflow(request: Request) -> Response:
    """Unregister a workflow and its nodes, and wait for the requests that it has accepted."""
    server, name = server_of(request), request.path_params["workflow_name"]
    management.check_model_api(server.registry)
    management.Waiting.parse(await query_only(request))
    await server.workflows.unregister(name)
    return json_response({"status": f'Workflow "{name}" unregistered'})


def _summary(workflow: Workflow, request: Request) -> Document:
    url = describe_url(workflow.url, may_see_secrets(request))
    return {"workflowName": workflow.name, "workflowUrl": url}
