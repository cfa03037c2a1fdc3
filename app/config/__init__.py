"""One typed `Settings`, and the readers that fill it."""
