"""What workers take out of the memory budgets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

MEMORY = "memory"  # The host's. Each GPU is a resource too, named like cuda:0.
PROCESS_BYTES = 20 * 10**6  # About what a forked child takes before it loads anything.

Amounts = Mapping[str, int]  # Bytes, by resource.


@dataclass(frozen=True)
class Size:
    """One worker's memory, in bytes."""

    own: int = 0
    shared: int = 0  # Mapped weights, which all the model's workers have once between them.
    gpu: int = 0  # On each of its devices.
    loading: int = 0  # What it needs besides, until it has loaded.


def largest(sizes: Sequence[Size]) -> Size:
    return Size(*map(max, zip(*map(astuple, sizes), strict=True)))


def guess(file_bytes: int, *, on_gpu: bool) -> Size:
    """For a model that has never loaded. Most loaders hold a checkpoint and the model at the same time."""
    if on_gpu:
        return Size(own=PROCESS_BYTES, gpu=file_bytes, loading=file_bytes)
    return Size(own=PROCESS_BYTES + file_bytes, loading=file_bytes)


def gpus_of(device: str) -> list[str]:
    """A worker on cuda:2,3 has cuda:2 and cuda:3."""
    kind, _, indices = device.partition(":")
    return [f"cuda:{index}" for index in indices.split(",")] if kind == "cuda" else []


def taken(size: Size, devices: Sequence[str], *, loading: int = 0) -> Counter[str]:
    """By a model with a worker on each of `devices`, of which `loading` have yet to load."""
    amounts = Counter(
        {MEMORY: size.shared * bool(devices) + size.own * len(devices) + size.loading * loading}
    )
    for device in devices:
        amounts.update(dict.fromkeys(gpus_of(device), size.gpu))
    return amounts


def in_words(count: int) -> str:
    return f"{count / 10**9:.2f} GB" if count >= 10**9 else f"{count / 10**6:.0f} MB"
