"""Other servers' APIs, so that their clients work unchanged. They reach any model that declares its task.

`openai/`, `huggingface/`, `cohere.py` and `tei.py` each put one client's format around `app.service.tasks`.
"""
