"""Other servers' APIs, so that their clients work unchanged. They reach any model that declares its task.

`tasks/` asks a model for one task, in the form that docs/hub.md gives. `openai/`, `huggingface/`,
`cohere.py` and `tei.py` each put one client's format around that.
"""
