"""TorchServe's way to answer under continuous batching: each call gives each request a piece of its reply."""

import json
import time

import work

_unsent = {}


def outputs(replies, context):
    """A request has a row, and so a reply, only at its first step."""
    if not context.model_yaml_config.get("continuousBatching"):
        return replies
    ids = [context.get_request_id(index) for index in range(len(replies))]
    for each, reply in zip(ids, replies, strict=True):
        if reply:
            text = reply if isinstance(reply, str) else json.dumps(reply)
            _unsent[each] = [text[:2], text[2:4], text[4:]]
    work.note("step", *ids)
    time.sleep(0.005)  # Others may join before the next step.
    context.stopping_criteria = [lambda output, each=each: not _unsent[each] for each in ids]
    return [_unsent[each].pop(0) for each in ids]
