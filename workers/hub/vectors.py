"""Send vectors quickly: as compact JSON, or as a NumPy file to a request that accepts one."""

import io
from typing import Any

import numpy as np
import orjson

from ts.context import Context
from workers.hub import NPY


class _Vectors(np.ndarray):
    """An envelope sees an array of Python's floats. A plain reply has only the digits of a float32."""

    def __json_bytes__(self) -> bytes:
        return orjson.dumps(np.array(self, np.float32, order="C"), option=orjson.OPT_SERIALIZE_NUMPY)


def _accepts_npy(context: Context, index: int) -> bool:
    return bool(context.get_request_header(index, "Accept") == NPY)


def number_bytes(context: Context, index: int, *, in_envelope: bool) -> int:
    """The room that one number of a vector takes in this request's reply."""
    if _accepts_npy(context, index):
        return 4
    # The longest float32 with its comma, or a float64 on an indented line of its own.
    return 30 if in_envelope else 17


def sendable(vectors: np.ndarray, context: Context, index: int) -> Any:
    if not _accepts_npy(context, index):
        return vectors.astype(np.float64).view(_Vectors)
    np.save(file := io.BytesIO(), vectors)
    context.set_response_content_type(index, NPY)
    return file.getvalue()
