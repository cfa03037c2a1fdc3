"""Handlers for Hugging Face models. Only `options` may be imported without the `hub` extra."""

HANDLER = "workers.hub.handler"
OPENAI_PATH = "v1/embeddings"  # As `url_path`, it asks for OpenAI's formats.
