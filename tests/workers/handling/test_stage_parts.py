import mmap
from pathlib import Path

import numpy as np
import pytest
import torch

from ts.torch_handler.array_handler import ArrayHandler
from ts.torch_handler.image_classifier import ImageClassifier
from ts.torch_handler.text_classifier import TextClassifier
from workers.handling.stages import transfer
from workers.handling.stages.plan import Unfit, make_plan
from workers.handling.stages.transfer import Parted
from workers.spec import ModelSpec


class Subclass(ImageClassifier):
    topk = 1


class OwnPreprocess(ImageClassifier):
    def preprocess(self, data):
        return super().preprocess(data)


def plan(handler, device, cores=16, **settings):
    return make_plan(
        ModelSpec(name="m", model_dir=Path("/"), handler="", **settings), handler(), device, cores
    )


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
    found = plan(handler, device, cores, preprocess_workers=asked)
    assert (found.helpers if found else 0) == helpers


def test_a_batch_is_shared_only_where_rows_are_known_to_be_apart():
    shared, whole = (
        plan(kind, "cpu", preprocess_workers=8, batch_size=32) for kind in (Subclass, OwnPreprocess)
    )
    assert (shared.by_row, shared.depth) == (True, 4)
    assert (whole.by_row, whole.depth) == (False, 10)


def test_nothing_is_forked_once_metal_has_started():
    with pytest.raises(Unfit, match="Metal"):
        plan(ImageClassifier, "mps", preprocess_workers=2)


def test_sequences_are_never_staged():
    assert plan(ImageClassifier, "cuda:0", sequence_batching=True) is None
    with pytest.raises(Unfit, match="sequenceBatching"):
        plan(ImageClassifier, "cpu", sequence_batching=True, preprocess_workers=1)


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
