"""How many workers a model with `autoscale` should have.

Load is the requests in the pool, counted in what one worker can take at once. At a load above the number
of workers, requests wait. Each step up is a trial, which is undone unless more gets answered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

WINDOW_S = 1.0
TRIAL_BATCHES = 8  # For each worker. With fewer than that in a window, its throughput is mostly chance.
MAX_WINDOW_S = 4.0
LEAST_GAIN = 0.3  # Of what the new workers would add if each answered as much as an old one.
FIRST_HOLD_S, MAX_HOLD_S = 120.0, 3600.0  # How long until a step that did not help is tried again.


class Window(NamedTuple):
    """What was seen while the model had one set of ready workers."""

    loads: Sequence[float]  # Sampled at even intervals.
    answered: int
    batches: int
    seconds: float

    def load(self, quantile: float) -> float:
        return sorted(self.loads)[int(quantile * (len(self.loads) - 1))]


class Trial(NamedTuple):
    workers: int  # Before the step.
    rate: float


@dataclass(frozen=True)
class History:
    """What one decision leaves for the next."""

    calm_since: float  # When all the workers were last needed.
    needed: int = 0  # The most that were needed since then.
    trial: Trial | None = None
    ceiling: int = 0  # More than this did not help,
    ceiling_until: float = -math.inf  # and is not tried again before this.
    hold_s: float = FIRST_HOLD_S


class Decision(NamedTuple):
    workers: int
    why: str
    history: History


def is_complete(window: Window, workers: int) -> bool:
    """A slow model gets a longer window."""
    return window.seconds >= (WINDOW_S if _is_telling(window, workers) else MAX_WINDOW_S)


def decide(
    window: Window, history: History, *, workers: int, least: int, most: int, down_after_s: float, now: float
) -> Decision:
    rate, trial = window.answered / window.seconds, history.trial
    history = replace(history, trial=None)
    if trial and workers > trial.workers >= least and _did_not_help(window, trial, workers):
        history = History(
            now, 0, None, trial.workers, now + history.hold_s, min(2 * history.hold_s, MAX_HOLD_S)
        )
        why = (
            f"{workers} answered {rate:.0f} requests a second, and {trial.workers} answered {trial.rate:.0f}"
        )
        return Decision(trial.workers, why, history)

    needed = math.ceil(window.load(0.9))
    if needed >= workers:
        history = replace(history, calm_since=now, needed=0)
        most = min(most, history.ceiling) if now < history.ceiling_until else most
        more = min(math.ceil(window.load(0.25)), workers + max(1, workers // 2), most)
        if more <= workers:
            return Decision(workers, "", history)
        trial = Trial(workers, rate) if _is_telling(window, workers) else None
        return Decision(more, "requests keep waiting", replace(history, trial=trial))

    # However little the last worker has to do, it stays until a whole period has had no request.
    needed = max(needed, history.needed, min(window.answered, 1))
    if now - history.calm_since < down_after_s:
        return Decision(workers, "", replace(history, needed=needed))
    fewer = max(needed, least, workers // 2)
    why = f"the last {down_after_s:g} s needed no more than {needed}" if fewer < workers else ""
    return Decision(fewer, why, replace(history, calm_since=now, needed=0))


def _is_telling(window: Window, workers: int) -> bool:
    return window.batches >= TRIAL_BATCHES * workers


def _did_not_help(window: Window, trial: Trial, workers: int) -> bool:
    """Workers that have caught up answer only what arrives, which says nothing against them."""
    gain = window.answered / window.seconds / trial.rate - 1
    return window.load(0.25) >= workers and gain < LEAST_GAIN * (workers / trial.workers - 1)
