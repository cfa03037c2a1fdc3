"""Check the models and workflows of a deployment, one at a time."""

import contextlib
import faulthandler
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import anyio
from anyio import from_thread, to_thread

from app.cli.check.model import Events, ModelCheck, check_rebuild
from app.cli.check.report import CheckReport, shown
from app.cli.output.progress import showing_progress
from app.cli.output.samples import SampleInput
from app.cli.output.terminal import console, fail, warn
from app.config.settings import ModelSettings, Settings, WorkflowSettings
from app.hosting.logs import configure_logging
from app.metrics.collector import Metrics
from app.registry import startup
from app.registry.registry import Registry
from app.registry.resolve import resolve, unmatched_overrides, with_requirements
from app.server import manager_options
from app.service.predictions import Predictions
from app.sources.opener import Opener, fallback_name
from app.sources.scratch import Scratch
from app.workflows.archive import configured_workflows, fallback_workflow_name, store_of
from app.workflows.registry import Workflows
from app.workflows.run import Run
from app.workflows.workflow import Workflow
from workers.errors import ServingError
from workers.failures import LoadFailed
from workers.manager import PoolManager


def check_all(settings: Settings, sample_file: Path | None, *, verbose: bool) -> tuple[bool, bool]:
    """Whether all passed, and whether a worker's thread is still running."""
    try:
        models = startup.declared_models(settings) + startup.store_models(settings)
        workflows = configured_workflows(settings)
        # A deployment that loads nothing at first registers its archives later.
        if not (models or workflows):
            everything = settings.model_copy(update={"load_models": ["all"], "load_workflows": ["all"]})
            models = startup.store_models(everything)
            workflows = configured_workflows(everything) if store_of(settings) else []
    except ServingError as error:
        fail(error.message)
    if not (models or workflows):
        fail("There is no model to check")
    configure_logging(settings.model_copy(update={"log_level": "info", "log_format": "text"}))
    if not verbose:
        logging.disable()  # The report has every failure.
    faulthandler.enable(sys.__stderr__ or 2)  # A crash in a thread ends us too, and should say where.
    sample = SampleInput(sample_file.name, sample_file.absolute()) if sample_file else None
    return anyio.run(_DeploymentCheck(settings, sample).run, models, workflows)


class _DeploymentCheck:
    def __init__(self, settings: Settings, sample: SampleInput | None) -> None:
        self._settings = settings
        self._sample = sample
        self._events = Events()
        # With no crash folder: a check must not change where the real server places a model.
        self._manager = PoolManager(manager_options(settings), self._events)
        self._reports: list[CheckReport] = []
        self._served: dict[str, list[str]] = {}  # The versions of each model, workflows' nodes included.

    async def run(self, models: list[ModelSettings], workflows: list[WorkflowSettings]) -> tuple[bool, bool]:
        with contextlib.closing(Scratch()) as scratch:
            async with self._manager.running():
                for declared in models:
                    with self._reporting(fallback_name(declared)) as report:
                        await self._check_model(declared, scratch, report)
                for workflow in workflows:
                    with self._reporting(fallback_workflow_name(workflow)) as report:
                        await self._check_workflow(workflow, report)
        for warning in unmatched_overrides(self._settings, self._served):
            warn(warning)
        failed = [report.title for report in self._reports if not report.passed]
        if (count := len(self._reports)) > 1:
            summary = f"\n{count - len(failed)} of {count} passed."
            console().print(f"{summary} Failed: {', '.join(failed)}" if failed else summary)
        return not failed, self._manager.running_threads > 0

    @contextlib.contextmanager
    def _reporting(self, title: str) -> Iterator[CheckReport]:
        """Show progress while the block fills a new report, and then print that."""
        self._reports.append(report := CheckReport(title))
        with showing_progress(lambda: [report.title], sys.__stderr__ or sys.stderr):
            yield report
        console().print("\n" * (len(self._reports) > 1), report.render(), sep="")

    async def _check_model(self, declared: ModelSettings, scratch: Scratch, report: CheckReport) -> None:
        opener = Opener(
            settings=self._settings, scratch=scratch, at_startup=True, checkpoint=from_thread.check_cancelled
        )
        try:
            model = await to_thread.run_sync(lambda: with_requirements(resolve(declared, opener), opener))
            report.title = f"{model.spec.name} {model.spec.version}"
            self._served.setdefault(model.spec.name, []).append(model.spec.version)
            for warning in model.warnings:
                report.add("warning", warning, "yellow")
            check = ModelCheck(model, self._manager, self._events, report)
            await check.run(self._sample, lambda: opener.restore(thorough=True))
        except (ServingError, OSError) as error:
            report.fail("open", error)
        finally:
            opener.close(for_good=False)

    async def _check_workflow(self, declared: WorkflowSettings, report: CheckReport) -> None:
        registry = Registry(self._settings, self._manager)
        workflows, started = Workflows(registry), time.monotonic()
        async with registry.running():
            try:
                workflow = await workflows.add(declared, from_api=False, at_startup=False)
            except ServingError as error:
                failure = error.failure if isinstance(error, LoadFailed) else None
                report.fail("load" if failure else "open", error.message, failure)
                return
            try:
                self._served |= {model.name: [model.version] for model in workflow.models.values()}
                await _load_nodes(workflow, report)
                report.add("load", f"{time.monotonic() - started:.2f} s, imports included")
                await self._try(workflow, Predictions(registry, Metrics(self._settings)), report)
            except LoadFailed as error:
                report.fail("load", error.message, error.failure)
            finally:
                await workflows.retire(workflow)

    async def _try(self, workflow: Workflow, predictions: Predictions, report: CheckReport) -> None:
        """The sample is sent after each load: a second one can skip a step, and fail only on a request."""
        report.add_sample(sample := self._sample)
        label, preface, started = "answer", "", time.monotonic()
        try:
            if sample:
                self._events.reset()
                reply = await Run(workflow, sample.request("sample-1"), predictions).result()
                report.add("answer", f"{shown(reply)}  ({(time.monotonic() - started) * 1000:.0f} ms)")
            await check_rebuild([model.pool for model in workflow.models.values()], report)
            if report.passed and sample:
                self._events.reset()
                label, preface = "rebuild", f"{workflow.name} fails on the sample after its second load: "
                await Run(workflow, sample.request("sample-2"), predictions).result()
        except ServingError as error:
            report.fail(label, preface + error.message, self._events.failure)


async def _load_nodes(workflow: Workflow, report: CheckReport) -> None:
    """Each is described as soon as it is ready, since it may fall asleep while the next one loads."""
    report.title = f"{workflow.name} (workflow)"
    for warning in workflow.spec.warnings:
        report.add("warning", warning, "yellow")
    for name, model in workflow.models.items():
        model.scale(model.pool.min_workers, model.pool.max_workers)  # A lazy one has not loaded yet.
        await model.pool.claim_workers()
        node, worker = workflow.spec.nodes[name], model.pool.workers[-1]
        what = f"the model {model.public_url}" if node.url else "a function"
        after = f" after {', '.join(node.parents)}" if node.parents else ""
        report.add("node", f"{name}{after}: {what}, on {worker.device}, in a {worker.placement.isolation}")
