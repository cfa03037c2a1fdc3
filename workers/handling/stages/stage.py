"""The part of a call that can run elsewhere: a native handler's `prepare`, or TorchServe's `preprocess`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ts._optimize.optimizer import is_ours
from workers.handling.stages.plan import stage_of
from workers.handling.stages.state import HandlerState
from workers.handling.stages.transfer import Parted

if TYPE_CHECKING:
    from workers.handling.handler import Handler, OpenCall

Prepare = Callable[[], Any]  # Runs the stage for one call.


class Unfit(NamedTuple):
    """The stage cannot run in a helper, so the worker does without them from now on."""

    reason: str  # The model's description shows it to everyone.
    detail: str = ""  # For the log alone, since it may quote a request.

    @classmethod
    def by(cls, what: str, error: Exception) -> "Unfit":
        return cls(f"{what} raised {type(error).__name__}", str(error))


class Stage:
    def __init__(self, handler: "Handler") -> None:
        self.native = handler.description.native
        self._target = handler.target
        self.name = stage_of(handler.description, self._target)
        self.state = HandlerState(handler.spec.model_dir, self._target, handler.context, self.name)
        self.reached = self.native  # Whether the last call got as far as the stage.
        self._arguments: Any = None  # Those that `handle` passed, if it may go on to read them.

    def watch(self, prepare: Prepare) -> tuple[Any, Parted | Unfit]:
        """Run the stage. Return its result, and also that pickled, or why a helper could not give it."""
        value = self.state.watch(prepare, self._arguments)
        if unfit := self.lost_write():
            return value, unfit
        try:
            return value, Parted.of(value)
        except Exception as error:
            return value, Unfit.by(f"given the result of {self.name}, pickle", error)

    def lost_write(self) -> Unfit | None:
        """What the stage wrote to when it was last watched, whether it then returned or raised."""
        if name := self.state.written:
            return Unfit(f"{self.name} writes to {name}, which the rest of the handler would not see")
        return None

    def run(self, call: "OpenCall", instead: Callable[[Prepare], Any]) -> Any:
        """Run a call, with `instead(prepare)` in the place of its stage. That is called once at most."""
        if self.native:
            return call.run(instead(call.prepare))
        # TorchServe's `handle` calls the stage itself, so the method is swapped for the length of the call.
        attributes, method = vars(self._target), getattr(self._target, self.name)
        was_set, self.reached = self.name in attributes, False

        def restore() -> None:
            attributes.pop(self.name, None)
            attributes.update({self.name: method} if was_set else {})

        def swapped(*args: Any, **kwargs: Any) -> Any:
            restore()
            self.reached, self._arguments = True, None if is_ours(self._target.handle) else args
            return instead(partial(method, *args, **kwargs))

        attributes[self.name] = swapped
        try:
            return call.run(call.prepare())
        finally:
            restore()
