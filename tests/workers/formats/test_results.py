"""NumPy and torch values, wherever they sit in a result, and in each format that carries one."""

import io
import json
import struct

import numpy as np
import pytest
import torch

from workers.formats import codec, oip
from workers.handling.envelopes import arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAIR = [0.5, 2.0]
VALUES = {
    "bfloat16": (lambda: torch.tensor(PAIR, dtype=torch.bfloat16), PAIR),
    "float8": (lambda: torch.tensor(PAIR).to(torch.float8_e4m3fn), PAIR),
    "with a gradient": (lambda: torch.tensor(PAIR, requires_grad=True) * 1, PAIR),
    "sparse": (lambda: torch.tensor(PAIR).to_sparse(), PAIR),
    "quantized": (lambda: torch.quantize_per_tensor(torch.tensor(PAIR), 0.5, 0, torch.quint8), PAIR),
    "nested": (lambda: torch.nested.nested_tensor([[1], [2, 3]]), [[1], [2, 3]]),
    "size": (lambda: torch.Size([1, 2]), [1, 2]),
    "topk": (lambda: torch.tensor(PAIR).topk(1), [[2.0], [1]]),
    "ragged": (lambda: [np.arange(1), np.arange(2)], [[0], [0, 1]]),
    "scalars": (lambda: [np.float16(0.5), torch.tensor(2.0), 3.0], [*PAIR, 3.0]),
    "lists of tensors": (lambda: [[torch.tensor(0.5)], [torch.tensor(2.0)]], [[0.5], [2.0]]),
    "long double": (lambda: np.array(PAIR, np.longdouble), PAIR),
    "big-endian": (lambda: np.array(PAIR, ">f4"), PAIR),
    "strided": (lambda: np.array([0.5, 9, 2.0])[::2], PAIR),
    "strings": (lambda: np.array(["a", "b"]), ["a", "b"]),
    "dates": (lambda: np.array(["2020-01-02T03:04:05"], "M8[s]"), ["2020-01-02T03:04:05"]),
    "records": (lambda: np.array([(1, 0.5)], "i4,f4"), [[1, 0.5]]),
    "objects": (lambda: np.array([{np.int8(1): torch.tensor(2)}]), [{"1": 2}]),
    "keys": (
        lambda: [{np.int64(3): 0, np.float32(0.5): 0, np.True_: 0, np.str_("a"): 0, torch.tensor(4): 0}],
        [{"3": 0, "0.5": 0, "true": 0, "a": 0, "4": 0}],
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_sent_from_anywhere_in_a_result(name):
    make, expected = VALUES[name]
    assert json.loads(codec.encode({"in": (make(),)})[0]) == {"in": [expected]}
    assert json.loads(oip.as_bytes({"in": (make(),)})) == {"in": [expected]}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("raw", [False, True])
def test_a_value_makes_the_v2_output_that_its_lists_would(name, raw):
    def sent(value):
        tensor = arrays.to_tensor("y", value, raw=raw, keep_json=True)
        body, _ = oip.encode(oip.Message([tensor]), "outputs")
        return tensor.shape, arrays.to_nested(tensor) if raw else json.loads(body)["outputs"][0]["data"]

    make, expected = VALUES[name]
    assert sent(make()) == sent(expected)


@pytest.mark.parametrize(
    "cut",
    [
        lambda batch: batch[0],
        lambda batch: batch[0, 0],
        lambda batch: batch.split(1)[0],
        lambda batch: batch.T.unbind(1)[0],
        lambda batch: batch[0].expand(2, 2),  # It is as large as the batch, but it is not the batch.
    ],
)
def test_a_row_of_a_batch_is_sent_without_the_other_rows(cut):
    row = cut(torch.tensor([[1111111111] * 2, [2222222222] * 2]))
    body, _ = codec.encode(row)
    assert torch.equal(torch.load(io.BytesIO(body)), row)
    assert struct.pack("<q", 2222222222) not in body
