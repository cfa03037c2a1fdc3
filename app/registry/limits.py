"""What a name, a version and a count may be."""

import re

from workers.errors import BadRequest, InvalidModel
from workers.spec import ModelSpec

MAX_WORKERS = 256  # Of one model version.
MAX_NAME_CHARS = 128
MAX_NUMBER = 2**31 - 1  # Of any size or time: what TorchServe's clients and the gRPC messages can hold.
_SIZES = ("max_response_size", "engine_cache_size")  # In bytes, so they may be larger.

NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_NAME_CHARS - 1}}}")


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidModel(
            f"{name!r:.150} cannot be a model's name: use up to {MAX_NAME_CHARS} letters, digits, "
            "'_', '.' and '-', and do not begin with '.' or '-'"
        )


def check_version(version: str) -> None:
    """Archivers accept any text, so refuse only what a URL's path could not name."""
    fits = 0 < len(version) <= MAX_NAME_CHARS and version.isprintable()
    if not fits or "/" in version or version in ("all", ".", ".."):
        raise InvalidModel(
            f"{version!r:.150} cannot be a version: use up to {MAX_NAME_CHARS} printable characters "
            "without '/', and not the word 'all'"
        )


def check_workers(least: int, most: int) -> None:
    if least < 0 or max(least, most) > MAX_WORKERS:
        raise BadRequest(f"A model can have from 0 to {MAX_WORKERS} workers")
    if most < least:
        raise BadRequest(f"The maximum number of workers, {most}, is below the minimum, {least}")


def check_spec(spec: ModelSpec) -> None:
    for name, value in vars(spec).items():
        if isinstance(value, int | float) and name not in _SIZES and not value <= MAX_NUMBER:
            raise InvalidModel(f"{spec.label}: {name} is above the limit of {MAX_NUMBER}")
    if spec.ranks > MAX_WORKERS:
        raise InvalidModel(f"{spec.label}: a worker can have at most {MAX_WORKERS} ranks")
