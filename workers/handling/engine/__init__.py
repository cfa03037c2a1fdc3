"""Another engine's OpenAI-compatible server, such as llama.cpp's or vLLM's, as a worker's entry.

The worker's child starts it through a `keeper`, watches its `health`, and relays requests to it.
"""

# What a request's path may ask of an engine. Its other routes can show one client's prompts to another.
CHAT, COMPLETIONS = "v1/chat/completions", "v1/completions"
EMBEDDINGS, RERANK, MODELS = "v1/embeddings", "v1/rerank", "v1/models"
ROUTES = (CHAT, COMPLETIONS, EMBEDDINGS, RERANK, MODELS)

# The tasks that an engine can have, each with its route. Generation has `COMPLETIONS` too.
TASK_ROUTES = {"text-generation": CHAT, "embeddings": EMBEDDINGS, "reranking": RERANK}
