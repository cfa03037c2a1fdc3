"""Load every node of one workflow with no server around it, send a request through, and report."""

import time

from app.cli.check.model import Events, check_rebuild
from app.cli.check.report import CheckReport, shown
from app.cli.output.samples import SampleInput
from app.config.settings import Settings, WorkflowSettings
from app.metrics.collector import Metrics
from app.registry.registry import Registry
from app.service.predictions import Predictions
from app.workflows.registry import Workflows
from app.workflows.run import Run
from app.workflows.workflow import Workflow
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.manager import PoolManager


async def check_workflow(
    declared: WorkflowSettings,
    settings: Settings,
    manager: PoolManager,
    events: Events,
    sample: SampleInput | None,
    report: CheckReport,
    served: dict[str, list[str]],
) -> None:
    """`served` gains the names and versions of its nodes."""
    registry = Registry(settings, manager)
    workflows, started = Workflows(registry), time.monotonic()
    async with registry.running():
        try:
            workflow = await workflows.add(declared, from_api=False, at_startup=False)
        except ServingError as error:
            failure = error.failure if isinstance(error, LoadFailed) else None
            report.fail("load" if failure else "open", error.message, failure)
            return
        try:
            served |= {model.name: [model.version] for model in workflow.models.values()}
            for model in workflow.models.values():  # A lazy one has not loaded yet.
                model.scale(model.pool.min_workers, model.pool.max_workers)
                await model.pool.claim_workers()
            _describe(workflow, report)
            report.add("load", f"{time.monotonic() - started:.2f} s, imports included")
            await _try(workflow, Predictions(registry, Metrics(settings)), events, sample, report)
        except LoadFailed as error:
            report.fail("load", error.message, error.failure)
        finally:
            await workflows.retire(workflow)


def _describe(workflow: Workflow, report: CheckReport) -> None:
    report.title = f"{workflow.name} (workflow)"
    for warning in workflow.spec.warnings:
        report.add("warning", warning, "yellow")
    for name, model in workflow.models.items():
        node, worker = workflow.spec.nodes[name], model.pool.workers[-1]
        what = f"the model {model.public_url}" if node.url else "a function"
        after = f" after {', '.join(node.parents)}" if node.parents else ""
        report.add("node", f"{name}{after}: {what}, on {worker.device}, in a {worker.placement.isolation}")


async def _try(
    workflow: Workflow,
    predictions: Predictions,
    events: Events,
    sample: SampleInput | None,
    report: CheckReport,
) -> None:
    """The sample is sent after each load, since a second one can skip a step and fail only on a request."""
    report.add("sample", *([sample.label] if sample else ["none sent; give one with --sample FILE", "dim"]))
    label, preface, started = "answer", "", time.monotonic()
    try:
        if sample:
            events.reset()
            reply = await Run(workflow, sample.request("sample-1"), predictions).result()
            report.add("answer", f"{shown(reply)}  ({(time.monotonic() - started) * 1000:.0f} ms)")
        await check_rebuild([model.pool for model in workflow.models.values()], report)
        if report.passed and sample:
            events.reset()
            label, preface = "rebuild", f"{workflow.name} fails on the sample after its second load: "
            await Run(workflow, sample.request("sample-2"), predictions).result()
    except ServingError as error:
        report.fail(label, preface + error.message, events.failure)
