"""Settings of the interpreter and of OpenMP that suit a server. A user's own choice is kept."""

import gc
import os

_DEFAULT_GC_THRESHOLDS = (700, 2000)  # Up to Python 3.12, and since.


def tune_process() -> None:
    """Call it before torch is imported, here or in a child."""
    # The requests in flight alone pass the default. They would then age into the oldest generation, and
    # have it scanned, torch and all, several times a second.
    if gc.get_threshold()[0] in _DEFAULT_GC_THRESHOLDS:
        gc.set_threshold(20_000)
    # After each operation torch's threads spin for milliseconds, so even a tiny model would keep every
    # core from the event loop and from other workers. This still bridges the gap between two layers.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
