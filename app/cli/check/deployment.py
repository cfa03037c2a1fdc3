"""Put each model of a deployment on trial, one at a time."""

import contextlib
import dataclasses
import faulthandler
import functools
import logging
import sys
from pathlib import Path

import anyio
from anyio import from_thread, to_thread

from app.cli.check.model import Events, Report, Trial
from app.cli.output.progress import showing_progress
from app.cli.output.samples import Sample
from app.cli.output.terminal import console, fail
from app.config.settings import ModelSettings, Settings
from app.hosting.logs import configure_logging
from app.registry import startup
from app.registry.resolve import resolve, with_requirements
from app.server import supervisor_options
from app.sources.opener import Opener, fallback_name
from app.sources.scratch import Scratch
from workers.errors import ServingError
from workers.supervisor import Supervisor


def try_all(settings: Settings, sample_file: Path | None, *, verbose: bool) -> tuple[bool, bool]:
    """Whether all passed, and whether a worker's thread is still running."""
    try:
        models = startup.declared_models(settings) + startup.store_models(settings)
        # A deployment that loads nothing at first registers its archives later.
        models = models or startup.store_models(settings.model_copy(update={"load_models": ["all"]}))
    except ServingError as error:
        fail(error.message)
    if not models:
        fail("There is no model to check")
    configure_logging(settings.model_copy(update={"log_level": "info", "log_format": "text"}))
    if not verbose:
        logging.disable()  # The report has every failure.
    faulthandler.enable(sys.__stderr__ or 2)  # A crash in a thread ends us too, and should say where.
    sample = Sample(sample_file.name, sample_file.absolute()) if sample_file else None
    return anyio.run(_try_all, settings, models, sample)


async def _try_all(
    settings: Settings, models: list[ModelSettings], sample: Sample | None
) -> tuple[bool, bool]:
    events, failed = Events(), []
    # With no crash folder: a check must not change where the real server places a model.
    supervisor = Supervisor(dataclasses.replace(supervisor_options(settings), crash_dir=None), events)
    with contextlib.closing(Scratch()) as scratch:
        async with supervisor.running():
            for number, declared in enumerate(models):
                report = Report(declared.name or fallback_name(declared))
                opener = Opener(
                    settings=settings,
                    scratch=scratch,
                    at_startup=True,
                    checkpoint=from_thread.check_cancelled,
                )
                with showing_progress(functools.partial(_names, report), sys.__stderr__ or sys.stderr):
                    await _try_one(declared, opener, supervisor, events, sample, report)
                console().print("\n" * bool(number), report.render(), sep="")
                failed += [] if report.passed else [report.title]
    if len(models) > 1:
        summary = f"\n{len(models) - len(failed)} of {len(models)} passed."
        console().print(f"{summary} Failed: {', '.join(failed)}" if failed else summary)
    return not failed, supervisor.running_threads > 0


async def _try_one(
    declared: ModelSettings,
    opener: Opener,
    supervisor: Supervisor,
    events: Events,
    sample: Sample | None,
    report: Report,
) -> None:
    try:
        model = await to_thread.run_sync(lambda: with_requirements(resolve(declared, opener), opener))
        report.title = f"{model.spec.name} {model.spec.version}"
        for warning in model.warnings:
            report.add("warning", warning, "yellow")
        await Trial(model, supervisor, events, report).run(sample)
    except (ServingError, OSError) as error:
        report.fail("open", error)
    finally:
        opener.close(for_good=False)


def _names(report: Report) -> list[str]:
    return [report.title]
