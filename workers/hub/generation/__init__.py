"""Text generation for hub models. Only this file and `form` may be imported without the `hub` extra."""

HANDLER = "workers.hub.generation.handler"
# Each request is a call of its own, and `batchSize` of them generate together.
MODEL_CONFIG = {"asyncCommunication": True, "asyncBatching": True, "batchSize": 32, "maxBatchDelay": 0}

# A request that accepts this type is answered with lines of JSON, each with some new `text`. The last also
# has `finish_reason`, `stop_sequence`, `prompt_tokens` and `completion_tokens`.
EVENTS = "application/x-ndjson"
