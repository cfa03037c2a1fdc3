"""A child collects garbage rarely while it loads, and as usual afterwards."""

import gc

import pytest

from workers.runners.process.collector import LOADING_THRESHOLD

HANDLER = """
    import gc, weakref

    class Scratch:
        def __init__(self):
            self.cycle = self

    scratch, while_loading = weakref.ref(Scratch()), gc.get_threshold()[0]
    {own_setting}

    class Handler:
        def prepare(self, item):
            return gc.get_threshold()[0]

        def predict(self, batch):
            return [[while_loading, each, gc.get_threshold()[0], scratch() is None] for each in batch]
"""


@pytest.mark.parametrize("own", [None, 1234])
def test_the_worker_and_its_helpers_serve_with_the_usual_threshold_or_the_handlers_own(deploy, own):
    source = HANDLER.format(own_setting=f"gc.set_threshold({own})" if own else "")
    model, expected = deploy(source, preprocessWorkers=1), own or gc.get_threshold()[0]
    for _ in range(3):  # The worker prepares the first batch itself.
        assert model.answer() == [LOADING_THRESHOLD, expected, expected, True]
    assert model.describe()["handler"]["preprocessWorkers"] == 1
