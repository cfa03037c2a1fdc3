"""What the protocols' tests share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype


def batches_of(size):
    """Settings under which exactly that many requests always run together."""
    return {"batchSize": size, "maxBatchDelay": 100_000, "strictBatchDelay": True}


def together(call, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call, arguments))


def client_of(server):
    address = server.url.removeprefix("http://")
    return triton.InferenceServerClient(address, connection_timeout=120, network_timeout=120)


def inputs_of(arrays, binary=True):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def infer(server, model, arrays, *, binary=True, **options):
    """Through the stock client, which has its defaults unless told otherwise."""
    with client_of(server) as client:
        return client.infer(model, inputs_of(arrays, binary), **options)


def tensor(data, datatype="FP32", name="x", **fields):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data, **fields}


def post(server, model, *inputs, route="infer", **fields):
    return server.client.post(f"/v2/models/{model}/{route}", json={"inputs": inputs, **fields})


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)  # Strict: the shape and the dtype too.
