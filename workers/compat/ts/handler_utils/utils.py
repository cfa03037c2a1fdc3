"""Streaming, and importing a class that a configuration file names."""

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ts.context import Context
from ts.utils.util import PredictionException


def send_intermediate_predict_response(
    ret: Sequence[Any], req_id_map: Mapping[int, str], message: str, code: int, context: Context
) -> None:
    """Send `ret[key]` now to each request in `req_id_map`. Any `code` but 200 fails the batch."""
    if code != 200:
        raise PredictionException(message, code)
    channel = getattr(context, "cl_socket", None)
    if channel is None or os.getenv("LOCAL_RANK", "0") != "0":
        return
    # The ids say who is meant: a micro-batch numbers its own slice from zero, and an id that is not in
    # this batch belongs to one that is over. Only rows that share an id, under an envelope, go by key.
    current = context.request_ids or {}
    positions = {request_id: idx for idx, request_id in current.items()}
    pieces = {
        key if current.get(key) == request_id else positions[request_id]: ret[key]
        for key, request_id in req_id_map.items()
        if request_id in positions
    }
    if pieces:
        channel.send(pieces)


def import_class(class_name: str, module_prefix: str | None = None) -> Any:
    """Import `package.module.Class`, of which `module_prefix` may give the beginning."""
    module, _, name = ".".join(filter(None, (module_prefix, class_name))).rpartition(".")
    if not (module and class_name):
        raise ImportError(f"{class_name!r} does not name a class: write it as package.module.Class")
    try:
        return getattr(importlib.import_module(module), name)
    except AttributeError as error:
        raise ImportError(f"Cannot import {name} from {module}: {error}") from error
