"""Settings of the interpreter that suit a server."""

import gc

_DEFAULT_THRESHOLDS = (700, 2000)  # Up to Python 3.12, and since. Any other is the user's choice.


def calm_the_collector() -> None:
    """The requests in flight alone pass the default threshold.

    They would then age into the oldest generation, and have it all scanned, torch too, many times a second.
    """
    if gc.get_threshold()[0] in _DEFAULT_THRESHOLDS:
        gc.set_threshold(20_000)
