"""Which device a worker gets, and how many CPU threads. Pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.errors import InvalidModel
from workers.spec import ModelSpec


@dataclass(frozen=True)
class Hardware:
    cpus: int
    gpus: int = 0  # That workers may use.
    gpus_present: bool = False  # Even if `number_of_gpu` forbids them all.
    mps: bool = False


def usable_devices(spec: ModelSpec, hardware: Hardware) -> list[str]:
    """The devices that the model's workers share out. Asking by name for a missing one is an error."""
    kind, _, index = spec.device.partition(":")
    # The server process never initialises CUDA, so a thread worker has only the CPU.
    if kind == "cpu" or (kind == "auto" and (not hardware.gpus or spec.isolation == "thread")):
        return ["cpu"]
    if kind == "mps":
        if not hardware.mps:
            raise InvalidModel(f"Model {spec.label} asks for mps, which needs a Mac with Apple silicon")
        return ["mps"]
    if int(index or 0) >= hardware.gpus:
        raise InvalidModel(f"Model {spec.label} asks for {spec.device}, but {hardware.gpus} GPUs are usable")
    if index and spec.parallel_level <= 1:
        return [f"cuda:{int(index)}"]
    # As in TorchServe, one id that this machine lacks voids the list: archives move between machines.
    listed = spec.device_ids and max(spec.device_ids) < hardware.gpus
    gpus = spec.device_ids if listed else range(int(index or 0), hardware.gpus)
    each = max(spec.parallel_level, 1)
    if each > len(gpus):
        raise InvalidModel(f"A worker of model {spec.label} needs {each} GPUs, but {len(gpus)} are usable")
    starts = range(0, len(gpus) - each + 1, each)
    return ["cuda:" + ",".join(map(str, gpus[start : start + each])) for start in starts]


def as_seen_by_child(device: str) -> str:
    """A worker with several GPUs, such as cuda:2,3, is shown only those, and so counts them from 0."""
    return "cuda:0" if "," in device else device


def choose_device(usable: Sequence[str], in_use: Sequence[str]) -> str:
    """The least used: new workers rotate, and a replacement takes the place that fell free."""
    return min(usable, key=in_use.count)


def thread_share(cpus: int, workers: int) -> int:
    """Torch threads for each of `workers`. More threads than cores is many times slower, not a little."""
    return max(1, cpus // max(1, workers))
