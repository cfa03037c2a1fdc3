"""Weights that are mapped from a file count as shared, and can leave memory."""

import mmap
import os

import numpy as np
import pytest

from workers import host

pytestmark = pytest.mark.skipif(not host.LINUX, reason="only Linux says which pages belong to a file")

SIZE = 2**23


def resident_weights():
    return host.process_memory(os.getpid(), with_forks=False).weights


def mapped(file):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(bytes([1]) * SIZE)
    with file.open("rb") as source:
        return np.frombuffer(mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


@pytest.mark.parametrize("name", ["model.safetensors", "graph.weights", "blobs/07cadb9f25677c8d"])
def test_they_are_counted_and_released_under_each_name(tmp_path, name):
    weights = mapped(tmp_path / name)
    assert weights.all()
    before = resident_weights()
    host.release_memory([weights.ctypes.data])
    assert resident_weights() <= before - SIZE and weights.all()


def test_a_write_to_them_is_not_lost(tmp_path):
    weights = mapped(tmp_path / "model.safetensors")
    weights[0] = 2
    host.release_memory([weights.ctypes.data])
    assert weights[0] == 2
