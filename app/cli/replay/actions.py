"""What `relight replay` does once its options are read. Each action returns the exit status."""

import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import anyio
from anyio import to_thread

from app.archives.contents import Entries
from app.cli.output.terminal import console, plain, warn
from app.cli.replay import exported, pytest_file, report
from app.cli.replay.case import FAILED, NOT_TRIED, PASSED, Case, NotTried
from app.cli.replay.replayer import Replayer
from app.cli.replay.rollout import RolloutCheck
from app.cli.replay.target import Choices, Target, located, name_of
from app.config.settings import ModelSettings, Settings
from app.config.state import state_dir
from app.failures.tables import StoreError
from app.hosting.logs import configure_logging, flushing_logs
from app.registry import startup
from app.registry.resolve import Resolved, resolve
from app.registry.snapshots import JsonFormat
from app.sources.opener import Opener, target_of
from app.sources.scratch import Scratch
from app.sources.urls import is_path, public_url
from workers.errors import ServingError
from workers.placement.scan import read_source


@dataclass(frozen=True)
class Actions:
    """Its methods raise NotTried."""

    settings: Settings  # Of the deployment here.
    choices: Choices
    verbose: bool

    def replay(self, case: Case, target: Target, source: str, *, debug: bool) -> int:
        async def replay() -> int:
            async with self._replayer(target) as replayer:
                report.announce(case, source)
                report.print_notes(target.notes + report.request_notes(case.batches[0]))
                result = await replayer.run(case.batches[0], debug=debug)
                differences = await to_thread.run_sync(
                    report.differences, case, replayer.spec, replayer.device
                )
                report.print_notes(replayer.notes + differences)
                report.print_result(case, result, replayer.spec)
            return PASSED if result.passed else FAILED

        return self._run(replay)

    def replay_all(self) -> int:
        return self._run(RolloutCheck(state_dir(self.settings), self.choices, self._replayer).run)

    def export(self, case: Case, target: Target, file: Path, *, with_model: bool, force: bool) -> int:
        declared, entries, handler = target.declared, Entries(), ""
        is_named = bool(declared.command or declared.engine or (declared.url or "").startswith("hf:"))
        with _new_file(file, force=force) as output, contextlib.ExitStack() as files:
            if with_model and not is_named:
                model = files.enter_context(self._opened(target, "Give --model PATH, or add --without-model"))
                entries, handler = self._pack(case, target, model, file)
            exported.write(output, case, entries, handler)
        held = "the model" if entries else "no copy of the model"
        if count := len(case.batches[0].requests):
            held = f"{count} {'request' if count == 1 else 'requests'} and {held}"
        console().print(plain(f"Wrote {file}, with {held}."))
        return PASSED

    def write_test(self, case: Case, target: Target, file: Path, *, force: bool) -> int:
        called = {name_of(each): each for each in self.choices.called}
        notes = target.notes + report.request_notes(case.batches[0])
        if is_path(target_of(target.declared)):
            with self._opened(target, "Give --model PATH") as model:
                names = pytest_file.models_called_by(model.spec) - called.keys()
            for name in sorted(names):
                if found := self._find_models(name):
                    called[name] = found[0]
                else:
                    notes.append(f"It may call the model {name}; if so, add --with {name}=PATH")
        source = pytest_file.source_of(case, target, called, file)
        with _new_file(file, force=force) as output:
            output.write(source.encode())
        report.print_notes(notes)
        console().print(plain(f"Wrote {file}. It holds what a client sent, so read it before you share it."))
        return PASSED

    def _pack(self, case: Case, target: Target, model: Resolved, file: Path) -> tuple[Entries, str]:
        """The model's files, and its handler among them."""
        if (spec := model.spec).command:
            return {}, ""
        entries, left_out = exported.model_files(model, target, file, state_dir(self.settings).resolve())
        for path, reason in sorted(left_out.items()):
            name = os.path.relpath(path, spec.saved_model or spec.model_dir)
            console(stderr=True).print(plain(f"Left out: {name} ({reason})"))
        if read_source(spec).digest != case.origin.digest:
            warn("The code that is packed differs from the code that failed")
        return entries, "" if spec.saved_model else spec.handler

    @contextlib.contextmanager
    def _opened(self, target: Target, remedy: str) -> Iterator[Resolved]:
        """The model's files, none of which is run."""
        with contextlib.closing(Scratch()) as scratch:
            opener = Opener(settings=target.settings(state_dir(self.settings)), scratch=scratch)
            try:
                model = resolve(target.declared, opener)
            except ServingError as error:
                raise NotTried(f"{error.message}. {remedy}") from None
            yield model

    @contextlib.asynccontextmanager
    async def _replayer(self, target: Target) -> AsyncIterator[Replayer]:
        replayer = Replayer(target, self.choices, state_dir(self.settings), self._find_models)
        refusal = None
        async with replayer.running():
            try:
                await replayer.open()
                yield replayer
            except ServingError as error:
                source = public_url(target_of(target.declared))
                remedy = "" if self.choices.model else ". To run another copy, give --model PATH"
                refusal = NotTried(f"Cannot open {source}: {error.message}{remedy}")
            except (NotTried, StoreError) as error:  # It would leave in an exception group.
                refusal = NotTried(error)
        if refusal:
            raise refusal

    def _find_models(self, name: str) -> list[ModelSettings]:
        """Among those that the deployment here configures, or had registered."""
        settings = self.settings.model_copy(update={"serve_example": False})
        saved = JsonFormat(state_dir(settings) / "snapshots").read() if settings.snapshots else None
        known = [*startup.declared_models(settings), *(saved.models if saved else ())]
        found: dict[str, ModelSettings] = {}
        for each in known + startup.store_models(settings):
            each = each.model_copy(update={"url": each.url and located(each.url, settings.model_store)})
            if name_of(each) == name:
                found.setdefault(target_of(each), each.model_copy(update={"name": name}))
        return list(found.values())

    def _run(self, work: Callable[[], Awaitable[int]]) -> int:
        configure_logging(Settings())
        if not self.verbose:
            logging.disable()  # The report has the failure.
        with flushing_logs():
            outcome = anyio.run(_until_signal, work)
        if isinstance(outcome, NotTried):
            raise outcome
        return outcome


async def _until_signal(work: Callable[[], Awaitable[int]]) -> int | NotTried:
    outcome: int | NotTried = NOT_TRIED
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:

        async def watch() -> None:
            nonlocal outcome
            outcome = 128 + await anext(signals)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl+C does not wait.
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                outcome = await work()
            except (NotTried, StoreError) as error:
                outcome = NotTried(error)
            tasks.cancel_scope.cancel()
    return outcome


@contextlib.contextmanager
def _new_file(path: Path, *, force: bool) -> Iterator[IO[bytes]]:
    """All of it or nothing, and for this user alone, since it holds a client's request."""
    if os.path.lexists(path) and not force:
        raise NotTried(f"{path} already exists; add --force to replace it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".relight-", dir=path.parent) as staging:
            (draft := Path(staging, path.name)).touch(0o600)
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
    except OSError as error:
        raise NotTried(f"Cannot write {path}: {error.strerror}") from None
