"""`relight replay --all`: every kept failure as a check, with each model loaded once."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from anyio import to_thread
from rich.text import Text

from app.cli.output.terminal import console, plain
from app.cli.replay import report
from app.cli.replay.case import FAILED, NOT_TRIED, PASSED, Case, NotKept, NotTried, summary
from app.cli.replay.replayer import Replayer
from app.cli.replay.target import Choices, Target, name_of
from app.failures.crashes import open_store
from app.failures.stored import StoredFailure

_STYLES = {"passed": "green", "FAILED": "bold red", "not kept": "yellow", "not tried": "yellow"}


class RolloutCheck:
    def __init__(
        self,
        state_dir: Path,
        choices: Choices,
        start: Callable[[Target], AbstractAsyncContextManager[Replayer]],
    ) -> None:
        if not state_dir.is_dir():  # A check in the wrong folder must not pass.
            raise NotTried(f"No server has used the state folder {state_dir}; give --state-dir or --config")
        self._state_dir, self._store = state_dir, open_store(state_dir)
        self._choices, self._start = choices, start
        self._counts: Counter[str] = Counter()

    async def run(self) -> int:
        if not (failures := self._chosen()):
            return PASSED
        groups: dict[str, tuple[Target, list[StoredFailure]]] = {}
        for failure in failures:
            with self._counting([failure]):
                target = Target.of(Case.from_store(self._store, failure.id), self._choices)
                groups.setdefault(repr((target.model, target.server)), (target, []))[1].append(failure)
        for target, waiting in groups.values():
            with self._counting(waiting):
                async with self._start(target) as replayer:
                    notes = list(target.notes)
                    while waiting:
                        with self._counting([failure := waiting.pop(0)]):
                            notes += await self._check(replayer, failure)
                    report.print_notes(notes + replayer.notes)
        return self._sum_up()

    def _chosen(self) -> list[StoredFailure]:
        """The oldest first. Other code, such as ./fixed, is seldom called what the model was."""
        failures = self._store.search().failures[::-1]
        names, whose = sorted({each.model for each in failures} - {""}), ""
        if (model := self._choices.model) and names:
            name = name_of(model)
            if name not in names and not model.name:
                if len(names) > 1:
                    raise NotTried(f"Say which of {', '.join(names)} this code is for: --model NAME=TARGET")
                name = names[0]
            failures = [each for each in failures if each.model == name]
            whose = f" of {name}, only of {', '.join(names)},"
        if not failures:
            console().print(plain(f"There are no failures{whose} in {self._state_dir}."))
        return failures

    async def _check(self, replayer: Replayer, failure: StoredFailure) -> list[str]:
        """Returns its notes. Its requests are read only now, since those of all failures may be large."""
        case = Case.from_store(self._store, failure.id, every_repeat=True)
        statuses: set[int] = set()
        for kept in case.batches:
            result = await replayer.run(kept)
            statuses |= {reply.status for reply in result.replies}
            if new := result.failure:
                how = "the same failure" if case.is_repeated_by(new) else "another failure"
                self._count("FAILED", failure, f"{how}, {summary(new, replayer.spec.model_dir)}")
                break
        else:
            now = f"answered {', '.join(map(str, sorted(statuses)))}" if statuses else "loads"
            self._count("passed", failure, f"{now}, was {summary(failure, case.origin.folder)}")
        differences = await to_thread.run_sync(report.differences, case, replayer.spec, replayer.device)
        return differences + report.request_notes(case.batches[0])

    @contextlib.contextmanager
    def _counting(self, failures: list[StoredFailure]) -> Iterator[None]:
        try:
            yield
        except NotTried as error:
            for failure in failures:
                self._count("not kept" if isinstance(error, NotKept) else "not tried", failure, str(error))

    def _count(self, verdict: str, failure: StoredFailure, text: str) -> None:
        self._counts[verdict] += 1
        said = report.one_line(f"{report.title(failure)}: {text}", 400)
        console().print(Text.assemble((f"{verdict:<10}", _STYLES[verdict]), plain(said)))

    def _sum_up(self) -> int:
        passed, failed, not_kept, not_tried = (self._counts[verdict] for verdict in _STYLES)
        said = f"{passed} passed, {failed} failed"
        said += f", {not_kept} not checked (no request kept)" if not_kept else ""
        said += f", {not_tried} could not be tried" if not_tried else ""
        console().print(plain(f"\n{said}.", "bold"))
        return FAILED if failed else NOT_TRIED if not_tried or not passed else PASSED
