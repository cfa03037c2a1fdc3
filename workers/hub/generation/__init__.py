"""Text generation for hub models. Only this file and `forms.py` may be imported without the `hub` extra."""

# A request that accepts this type is answered with lines of JSON, each with some new `text`, and perhaps
# `reasoning_content`, `tool_calls` and `logprobs`. The last also has `finish_reason`, `stop_sequence`,
# `prompt_tokens`, `cached_tokens` and `completion_tokens`.
EVENTS = "application/x-ndjson"
