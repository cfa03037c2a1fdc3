import mmap
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from ts.torch_handler.array_handler import ArrayHandler
from ts.torch_handler.image_classifier import ImageClassifier
from ts.torch_handler.text_classifier import TextClassifier
from workers.description import Description
from workers.errors import InvalidModel
from workers.handling.modes import choose_mode
from workers.handling.stages import transfer
from workers.handling.stages.plan import with_helpers
from workers.handling.stages.state import HandlerState
from workers.handling.stages.transfer import Parted
from workers.spec import ModelSpec


class Subclass(ImageClassifier):
    topk = 1


class OwnPreprocess(ImageClassifier):
    def preprocess(self, data):
        return super().preprocess(data)


def plan(handler, device, cores=16, **settings):
    """The description, and the mode."""
    spec = ModelSpec(name="m", model_dir=Path("/"), handler="", **settings)
    description = with_helpers(spec, Description(entry=""), handler(), device, cores)
    return description, choose_mode(spec, description)


@pytest.mark.parametrize(
    ("handler", "device", "cores", "asked", "helpers"),
    [
        (ImageClassifier, "cuda:0", 16, None, 14),
        (ImageClassifier, "cuda:0", 96, None, 16),
        (ImageClassifier, "cuda:1", 2, None, 1),
        (ImageClassifier, "mps", 16, None, 0),
        (ImageClassifier, "cuda:0", 1, None, 0),
        (ImageClassifier, "cuda:0", 16, 0, 0),
        (ImageClassifier, "cpu", 16, None, 0),
        (ImageClassifier, "cpu", 16, 3, 3),
        (TextClassifier, "cuda:0", 4, None, 2),
        (ArrayHandler, "cuda:0", 16, None, 0),
        (Subclass, "cuda:0", 16, None, 0),
        (Subclass, "cuda:0", 16, 5, 5),
    ],
)
def test_helpers_are_automatic_only_for_our_own_handlers_on_a_gpu(handler, device, cores, asked, helpers):
    description, mode = plan(handler, device, cores, preprocess_workers=asked)
    assert (description.preprocess_workers or 0, mode.executor) == (
        helpers,
        "staged" if helpers else "inline",
    )


@pytest.mark.parametrize(("kind", "shared", "depth"), [(Subclass, True, 4), (OwnPreprocess, False, 10)])
def test_a_batch_is_shared_only_where_rows_are_known_to_be_apart(kind, shared, depth):
    description, mode = plan(kind, "cpu", preprocess_workers=8, batch_size=32)
    assert (description.splits_batches, mode.depth) == (shared, depth)


def test_nothing_is_forked_once_metal_has_started():
    with pytest.raises(InvalidModel, match=r"preprocessWorkers.*mps.*Metal"):
        plan(ImageClassifier, "mps", preprocess_workers=2)


def test_sequences_are_never_staged():
    assert plan(ImageClassifier, "cuda:0", sequence_batching=True)[1].executor == "inline"
    with pytest.raises(InvalidModel, match=r"preprocessWorkers.*sequenceBatching"):
        plan(ImageClassifier, "cpu", sequence_batching=True, preprocess_workers=1)


def with_handle(body):
    names = {}
    exec(f"def handle(self, rows, context):\n    {body}", names)
    return type("Own", (), {"handle": names["handle"], "preprocess": list})


@pytest.mark.parametrize(
    "body",
    [
        "return self.postprocess(self.inference(self.preprocess(rows)))",
        "self.context = context; return [len(row) for row in self.preprocess(rows)]",
        "rows = self.preprocess(rows)\n    try: return rows\n    finally: print()",
    ],
)
def test_a_handle_that_begins_with_preprocess_needs_no_other_setting(body):
    assert plan(with_handle(body), "cpu", preprocess_workers=1)[1].executor == "staged"


@pytest.mark.parametrize(
    "body",
    [
        "self.charge(); return self.preprocess(rows)",
        "return self.preprocess(self.charge(rows))",
        "return self.preprocess(rows) if self.ready else self.charge()",
        "try: return self.preprocess(rows)\n    finally: self.charge()",
    ],
)
def test_a_handle_that_a_helper_would_repeat_is_refused_unless_it_allows_that(body):
    with pytest.raises(InvalidModel, match=r"preprocessWorkers.*before it calls preprocess.*splitFailed"):
        plan(with_handle(body), "cpu", preprocess_workers=1)
    assert plan(with_handle(body), "cpu", preprocess_workers=1, split_failed_batches=True)[1].depth


class Stateful:
    def __init__(self):
        self.scale, self.calls, self.sums, self.counts = 1, 0, torch.zeros(2), np.zeros(2)

    def preprocess(self, rows):
        return self.scaled(rows)

    def scaled(self, rows):
        return rows * self.scale


def test_only_a_write_to_what_the_stage_reads_outdates_the_helpers():
    state = HandlerState(Path("/nowhere"), handler := Stateful(), object(), "preprocess")
    handler.calls += 1
    assert state.changed_since_fork() == ""
    handler.scale = 2
    assert state.changed_since_fork() == "self.scale"


def test_a_write_inside_a_tensor_an_array_or_the_rows_is_seen():
    state, rows = HandlerState(Path("/nowhere"), handler := Stateful(), object(), "preprocess"), [{}]
    for write, name in (
        (lambda: handler.sums.add_(1), "self.sums"),
        (lambda: handler.counts.fill(1), "self.counts"),
        (lambda: rows[0].update(seen=True), "its argument"),
    ):
        state.watch(write, rows)
        assert state.written == name
    assert (state.watch(lambda: 7, rows), state.written) == (7, "")


HIDDEN_STATE = """
def make_counter():
    count = 0
    def counter():
        nonlocal count
        count += 1
    return counter

def with_a_default(seen=[], *, named={}):
    return seen, named

class Slotted:
    __slots__ = ("count",)

counter, slotted = make_counter(), Slotted()
"""


@pytest.mark.parametrize(
    ("write", "name"),
    [
        ("counter()", "counter.count"),
        ("with_a_default()[0].append(1)", "with_a_default.defaults"),
        ("with_a_default()[1].update(a=1)", "with_a_default.named"),
        ("counter.calls = 1", "counter.calls"),
        ("slotted.count = 1", "slotted.count"),
    ],
)
def test_a_write_to_a_closure_a_default_or_a_slot_is_seen(write, name, tmp_path, monkeypatch):
    module = types.ModuleType("hiding")
    module.__file__ = str(tmp_path / "hiding.py")
    exec(HIDDEN_STATE, vars(module))
    monkeypatch.setitem(sys.modules, "hiding", module)
    state = HandlerState(tmp_path, Stateful(), object(), "preprocess")
    state.watch(module.with_a_default, [])
    assert state.written == ""
    state.watch(lambda: exec(write, vars(module)), [])
    assert state.written == f"hiding.{name}"


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_arrives_whole():
    rest, arrays = Parted.of(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    with mmap.mmap(-1, 1000) as memory:
        found = Parted(rest, transfer.fetch(transfer.store(arrays, memory), memory, pinned=False)).joined()
    assert [each.tolist() for each in found.unbind()] == [[1], [1, 1]]


@pytest.mark.parametrize("room", [transfer.SHARED_BYTES, 100])
def test_every_kind_of_tensor_arrives_whole_and_outlives_the_shared_memory(room):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    tensors = [
        grid,
        grid.transpose(0, 2),
        grid.bfloat16(),
        grid > 3,
        grid[0, 0, 1],
        grid[:0],
        grid[:1, :1, ::4],
    ]
    sent = {"tensors": tensors, "array": np.arange(5000.0).reshape(50, 100).T, "text": ("é", None)}
    with mmap.mmap(-1, room) as memory:
        rest, arrays = Parted.of(sent)
        stored = transfer.store(arrays, memory)
        found = Parted(rest, transfer.fetch(stored, memory, pinned=False)).joined()
    assert len(rest) < 1000
    assert any(isinstance(place, bytes) for *_, place in stored) == (room == 100)
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0)
    assert np.array_equal(found["array"], sent["array"]) and found["text"] == sent["text"]
