"""Check the models and workflows of a deployment, one at a time."""

import contextlib
import faulthandler
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import anyio
from anyio import from_thread, to_thread

from app.cli.check.model import Events, ModelCheck
from app.cli.check.report import CheckReport
from app.cli.check.workflow import check_workflow
from app.cli.output.progress import showing_progress
from app.cli.output.samples import SampleInput
from app.cli.output.terminal import console, fail, warn
from app.config.settings import ModelSettings, Settings, WorkflowSettings
from app.hosting.logs import configure_logging
from app.registry import startup
from app.registry.resolve import resolve, unmatched_overrides, with_requirements
from app.server import manager_options
from app.sources.opener import Opener, fallback_name
from app.sources.scratch import Scratch
from app.workflows.archive import configured_workflows, fallback_workflow_name, store_of
from workers.errors import ServingError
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
    return anyio.run(_check_all, settings, models, workflows, sample)


async def _check_all(
    settings: Settings,
    models: list[ModelSettings],
    workflows: list[WorkflowSettings],
    sample: SampleInput | None,
) -> tuple[bool, bool]:
    events, reports = Events(), list[CheckReport]()
    served: dict[str, list[str]] = {}
    # With no crash folder: a check must not change where the real server places a model.
    manager = PoolManager(manager_options(settings), events)
    with contextlib.closing(Scratch()) as scratch:
        async with manager.running():
            for declared in models:
                opener = Opener(
                    settings=settings,
                    scratch=scratch,
                    at_startup=True,
                    checkpoint=from_thread.check_cancelled,
                )
                with _reporting(fallback_name(declared), reports) as report:
                    await _check_one(declared, opener, manager, events, sample, report, served)
            for workflow in workflows:
                with _reporting(fallback_workflow_name(workflow), reports) as report:
                    await check_workflow(workflow, settings, manager, events, sample, report, served)
    for warning in unmatched_overrides(settings, served):
        warn(warning)
    failed = [report.title for report in reports if not report.passed]
    if len(reports) > 1:
        summary = f"\n{len(reports) - len(failed)} of {len(reports)} passed."
        console().print(f"{summary} Failed: {', '.join(failed)}" if failed else summary)
    return not failed, manager.running_threads > 0


@contextlib.contextmanager
def _reporting(title: str, reports: list[CheckReport]) -> Iterator[CheckReport]:
    """Show progress while the block fills a new report, and then print that."""
    reports.append(report := CheckReport(title))
    with showing_progress(lambda: [report.title], sys.__stderr__ or sys.stderr):
        yield report
    console().print("\n" * (len(reports) > 1), report.render(), sep="")


async def _check_one(
    declared: ModelSettings,
    opener: Opener,
    manager: PoolManager,
    events: Events,
    sample: SampleInput | None,
    report: CheckReport,
    served: dict[str, list[str]],
) -> None:
    try:
        model = await to_thread.run_sync(lambda: with_requirements(resolve(declared, opener), opener))
        report.title = f"{model.spec.name} {model.spec.version}"
        served.setdefault(model.spec.name, []).append(model.spec.version)
        for warning in model.warnings:
            report.add("warning", warning, "yellow")
        await ModelCheck(model, manager, events, report).run(sample, lambda: opener.restore(thorough=True))
    except (ServingError, OSError) as error:
        report.fail("open", error)
    finally:
        opener.close(for_good=False)
