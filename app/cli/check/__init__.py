"""`relight check`: load and try models with no server."""
