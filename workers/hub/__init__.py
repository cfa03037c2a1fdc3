"""Handlers for Hugging Face models. Only `options`, `forms` and `schemas` work without the `hub` extra."""

from workers.hub import generation

HANDLER = "workers.hub.handler"
HANDLERS = (HANDLER, generation.HANDLER)

NPY = "application/x-npy"  # A request that accepts this type gets its vectors as a NumPy file.
TOKENS_HEADER = "x-input-tokens"
SECONDS_HEADER = "x-audio-seconds"
