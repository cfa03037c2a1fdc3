"""The `reload` setting: serving a model's files as they are edited."""
