"""What the handlers of all tasks share. Each is a typed class, as a user would write one."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

import transformers

from relight import HTTPError, Request
from ts._optimize import Optimizer
from ts.context import Context
from workers.description import Facts
from workers.hub.adapters.folders import laid_over
from workers.hub.adapters.loading import without_load_reports
from workers.hub.kernels import allow_downloads
from workers.hub.loader import Loader, local_view
from workers.hub.options import HubOptions
from workers.spec import ModelSpec

Input = TypeVar("Input")
Output = TypeVar("Output")


class HubHandler(abc.ABC):
    """A subclass adds `prepare` and `predict`, whose annotations are the model's schemas.

    `prepare` may run in a helper process, so it uses no device and its result can be pickled.
    """

    def load(self, spec: ModelSpec, device: str, context: Context) -> Facts:
        assert spec.saved_model is not None
        transformers.logging.disable_progress_bar()  # It would end up in the log.
        options = HubOptions.model_validate(spec.yaml_config.get("hub", {}))
        allow_downloads(options.download_kernels)
        (optimizer := Optimizer.of(context)).prepare_device()
        optimizer.shares_base = bool(spec.base_model and context.system_properties.get("weights_dir"))
        with (
            laid_over(spec.base_model, spec.saved_model) as saved,
            local_view(saved, options) as folder,
            without_load_reports() if spec.base_model else contextlib.nullcontext(),
        ):
            loader = Loader(spec, saved, folder, device, options, context, optimizer)
            return replace(self.build(loader) or Facts(), truncates=options.truncate)

    @abc.abstractmethod
    def build(self, loader: Loader) -> Facts | None:
        """Load the model and whatever else the task needs."""


def refusal(message: str) -> HTTPError:
    """For a well-formed request that this model cannot take."""
    return HTTPError(400, message)


def too_long(what: str, tokens: int | None, limit: int) -> HTTPError:
    """`tokens` is None for a text that was not read to its end."""
    return refusal(
        f"{what} has {tokens or f'more than {limit}'} tokens, and this model takes {limit}; "
        "shorten it, or set truncate to true in the request or in the model's config.hub"
    )


def add_up(request: Request, what: str, amount: float) -> float:
    """The request's total so far, for a limit. `prepare` is called once for each of its instances."""
    request._totals[what] = total = request._totals.get(what, 0) + amount
    return total


def add_to_header(request: Request, name: str, amount: float) -> None:
    """A request with several instances has one reply, which reports their total."""
    request.reply_headers[name] = str(round(type(amount)(request.reply_headers.get(name, 0)) + amount, 3))


def in_groups(
    items: Sequence[Input], key: Callable[[Input], Hashable], run: Callable[[list[Input]], Sequence[Output]]
) -> list[Output]:
    """Run the items that share a key together, and return their outputs in the items' order."""
    groups: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(key(item), []).append(index)
    outputs: dict[int, Output] = {}
    for indices in groups.values():
        outputs.update(zip(indices, run([items[index] for index in indices]), strict=True))
    return [outputs[index] for index in range(len(items))]
