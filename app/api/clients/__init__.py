"""Other servers' APIs, so that their clients work unchanged. They reach any model that declares its task.

Each module but `endpoint.py` and `forms.py` puts one client's format around `app.service.tasks`.
"""
