"""In the worker, what the helpers prepared takes the place of the handler's `preprocess`, once checked."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ts.utils.util import PredictionException
from workers.handling.exchange import Exchange
from workers.handling.stages.helper import Answer, Failed, Prepared, Refused
from workers.handling.stages.plan import Plan, Unfit
from workers.handling.stages.transfer import Parted
from workers.messages import Sample
from workers.optimize.schedule import Schedule


class StandIn:
    def __init__(self, handler: Any, plan: Plan, on_unfit: Callable[[str, str], None]) -> None:
        self.trusted = False  # Whether the helpers have yet given what the worker gives.
        self.called = False
        self._handler = handler
        self._plan = plan
        self._on_unfit = on_unfit
        self._schedule = Schedule()
        self._devices: list[Any] = []  # Where the worker's own `preprocess` leaves each tensor.

    @contextlib.contextmanager
    def serving(
        self, answers: Callable[[], Sequence[Answer]], exchanges: list[Exchange], samples: list[Sample]
    ) -> Iterator[None]:
        """Within it, the handler's first call of `preprocess` gets the helpers' result."""
        attributes, name = vars(self._handler), self._plan.method
        own, was_set = getattr(self._handler, name), name in attributes

        def restore() -> None:
            attributes.pop(name, None)
            attributes.update({name: own} if was_set else {})

        def preprocess(*args: Any, **kwargs: Any) -> Any:
            restore()
            self.called = True
            if self.trusted and not self._failure(found := answers()):
                with contextlib.suppress(Unfit):
                    value = self._value(found)
                    if not self._schedule.due() or self._first_row_agrees(value, own, args):
                        _take_effects(found, exchanges, samples)
                        return value
            expected = own(*args, **kwargs)  # If this raises, the input is to blame and not the helpers.
            self._check(answers(), expected)
            return expected

        attributes[name] = preprocess
        try:
            yield
        finally:
            restore()

    @staticmethod
    def _failure(answers: Sequence[Answer]) -> Failed | None:
        return next((each for each in answers if isinstance(each, Failed)), None)

    def _value(self, answers: Sequence[Answer]) -> Any:
        values = []
        for answer in answers:
            if isinstance(answer, Refused):
                raise PredictionException(*answer)
            assert isinstance(answer, Prepared)
            values.append(Parted(answer.rest, self._placed(answer.arrays)).joined())
        return list(itertools.chain.from_iterable(values)) if self._plan.by_row else values[0]

    def _placed(self, arrays: list[Any]) -> list[Any]:
        if len(kinds := set(self._devices)) > 1 and len(arrays) != len(self._devices):
            raise Unfit  # Only the worker's own `preprocess` can say where these belong.
        devices = self._devices if len(kinds) > 1 else [next(iter(kinds), None)] * len(arrays)
        return [
            each.to(device, non_blocking=device.type == "cuda") if device and hasattr(each, "to") else each
            for each, device in zip(arrays, devices, strict=True)
        ]

    def _first_row_agrees(self, value: Any, own: Any, args: Any) -> bool:
        """A quick check where rows are prepared one by one. Otherwise the whole batch is checked."""
        return self._plan.by_row and _same(value[:1], own(args[0][:1], *args[1:]))

    def _check(self, answers: Sequence[Answer], expected: Any) -> None:
        if failed := self._failure(answers):
            self._on_unfit(*failed)
            return
        try:
            arrays = Parted.of(expected).arrays
            devices = [each.device if hasattr(each, "to") and not each.is_cpu else None for each in arrays]
            self._devices = devices
            if not _same(self._value(answers), expected):
                raise Unfit("preprocess gives another result in a helper than in the worker")
        except Unfit as error:
            self._on_unfit(str(error), "")
        except Exception as error:
            self._on_unfit(*Failed.by("using a helper's result", error))
        else:
            self.trusted = True


def _same(one: Any, other: Any) -> bool:
    return Parted.of(one, comparable=True).same_as(Parted.of(other, comparable=True))


def _take_effects(answers: Sequence[Answer], exchanges: list[Exchange], samples: list[Sample]) -> None:
    """Do to the worker's context what `preprocess` did to the helpers'."""
    prepared = [each for each in answers if isinstance(each, Prepared)]
    samples += (sample for each in prepared for sample in each.samples)
    responses = (response for each in prepared for response in each.responses)
    for exchange, (status, headers) in zip(exchanges, responses, strict=True):
        if status != 200:
            exchange.report_status(status)
        exchange.get_response_headers().update(headers)
