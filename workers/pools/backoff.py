"""When to try again after a worker fails to load."""

from dataclasses import dataclass

MAX_FIRST_LOAD_ATTEMPTS = 5


def restart_delay_s(failures_in_a_row: int) -> float:
    """Restart at once the first time; after that, keep a broken model from hogging the machine."""
    return 0.0 if failures_in_a_row <= 1 else min(2.0 ** min(failures_in_a_row - 2, 6), 60.0)


@dataclass
class Backoff:
    failures: int = 0
    since: float = 0.0
    next_try: float = 0.0  # Infinite once we have given up.

    def failed(self, now: float, *, give_up_after_s: float | None = None) -> None:
        """Only a model that never loaded is given up on: one that has served may be missing a mount."""
        self.failures += 1
        self.since = self.since or now
        self.next_try = now + restart_delay_s(self.failures)
        if give_up_after_s is not None and (
            self.failures >= MAX_FIRST_LOAD_ATTEMPTS or self.next_try - self.since >= give_up_after_s
        ):
            self.next_try = float("inf")
