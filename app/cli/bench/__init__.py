"""`relight bench`: try batch sizes and worker counts on a real server."""
