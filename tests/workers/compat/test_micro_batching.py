import gc
import threading

import pytest

from ts.context import Context
from ts.handler_utils.micro_batching import MicroBatching
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.metrics.recorder import MetricsRecorder


class Squares:
    def __init__(self, **options):
        self.handle = MicroBatching(self, **options)

    def preprocess(self, rows):
        return [row() if callable(row) else row for row in rows]

    def inference(self, numbers):
        return [number * number for number in numbers]

    def postprocess(self, squares):
        return [(self.handle.get_micro_batch_idx(), square) for square in squares]


class Clients(list):
    send = list.append


@pytest.fixture
def context():
    return Context("m", ".", None, 4, None, "0", metrics=MetricsRecorder("m"))


def test_slices_overlap_and_come_back_in_order(context):
    last_started = threading.Event()
    rows = [lambda: last_started.wait(30) and 1, 2, 3, 4, lambda: last_started.set() or 5]
    handler = Squares(micro_batch_size=2, parallelism={"preprocess": 2})
    assert handler.handle(rows, context) == [(0, 1), (0, 4), (1, 9), (1, 16), (2, 25)]


def test_an_exception_fails_the_batch_at_once_and_its_stragglers_reach_no_client(context):
    handler = Squares(parallelism={"preprocess": 2})
    running, release = threading.Event(), threading.Event()

    def straggle():
        running.set()
        release.wait(30)
        send_intermediate_predict_response(["late"], {0: "old"}, "", 200, handler.context)
        return 1

    context.request_ids = {0: "old", 1: "failing"}
    context.cl_socket = clients = Clients()
    with pytest.raises(ZeroDivisionError):
        handler.handle([straggle, lambda: running.wait(30) / 0], context)
    release.set()
    assert handler.handle([3], context) == [(0, 9)]
    assert clients == []


@pytest.mark.parametrize("last_row", [2, "fails"])
def test_the_threads_end_when_the_handler_is_dropped(context, last_row):
    before = set(threading.enumerate())
    handler = Squares()
    try:
        handler.handle([1, last_row], context)
    except TypeError:
        assert last_row == "fails"
    threads = set(threading.enumerate()) - before
    assert len(threads) == 3
    del handler
    for thread in threads:
        for _ in range(100):  # A thread holds its last slice for a moment after reporting it.
            gc.collect()
            thread.join(0.3)
            if not thread.is_alive():
                break
        assert not thread.is_alive()


def test_parallelism_is_checked_and_can_change(context):
    handler = Squares()
    assert handler.handle([2], context) == [(0, 4)]
    handler.handle.parallelism = {"inference": 3}
    assert handler.handle.parallelism == {"preprocess": 1, "inference": 3, "postprocess": 1}
    assert handler.handle([3], context) == [(0, 9)]
    with pytest.raises(ValueError, match="infer: 1"):
        handler.handle.parallelism = {"infer": 1}
