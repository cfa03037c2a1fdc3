"""The kind of handler that a model's settings call for."""

from typing import Any

from workers.handling.exchange import Exchange
from workers.handling.handler import Handler
from workers.handling.stages.staged import HELPERS, StagedHandler
from workers.messages import Reply
from workers.outcome import Outcome
from workers.spec import ModelSpec


def handler_class(spec: ModelSpec) -> type[Handler]:
    return ContinuousHandler if spec.continuous_batching and not spec.async_handler else StagedHandler


class ContinuousHandler(Handler):
    """Asks the handler's `stopping_criteria` whether each output is its request's last."""

    def load(self, threads: int) -> Outcome:
        if self.spec.preprocess_workers:
            self.optimizer.drop(HELPERS, "with continuousBatching, one step must end before the next begins")
        return super().load(threads)

    def outcome(self, exchanges: list[Exchange], results: Any) -> Outcome:
        outcome = super().outcome(exchanges, results)
        criteria = self.context.stopping_criteria
        if outcome.fault is not None or not criteria:
            return outcome
        if len(criteria) < len(results):
            raise ValueError(f"context.stopping_criteria has {len(criteria)} items for {len(results)} rows")
        for reply, output, should_stop in zip(outcome.results, results, criteria, strict=False):
            if isinstance(reply, Reply):
                verdict = should_stop(output)
                reply.more = verdict is not None and not verdict
        return outcome
