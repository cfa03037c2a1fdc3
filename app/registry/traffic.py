"""Changing `registry.traffic`, and carrying it over a restart."""

import logging
from typing import TYPE_CHECKING

from app.config.split import Split, TrafficChoice
from app.registry.errors import Conflict
from app.registry.model import Model
from workers.failures import LoadFailed
from workers.pools.pool import Status

if TYPE_CHECKING:
    from app.registry.registry import Registry

log = logging.getLogger("relight.registry")

IS_A_SHADOW = "it is a shadow, which must not be able to stall or crash the server"


async def set_split(registry: "Registry", name: str, split: Split | None) -> None:
    """None ends the split. This waits for any version that is to answer and is still loading."""
    await registry.wait_started()
    if split is not None or name not in registry.traffic:
        default = registry.get(name)
        if default.workflow:
            raise Conflict(f"Model {name} is a node of the workflow {default.workflow}, and has one version")
    if split is None:
        registry.traffic.pop(name, None)
    else:
        for model in _answering(registry, name, split):
            if model.pool.status is Status.LOADING:
                try:
                    await model.pool.claim_workers()
                except LoadFailed:
                    break
        if problem := _problem(registry, name, split) or _cannot_answer(_answering(registry, name, split)):
            raise Conflict(problem)
        registry.traffic[name] = split
    log.info("The traffic of %s is now: %s", name, split or "all to the default version")
    registry.changed()


def follow_default(registry: "Registry", model: Model) -> None:
    """A new default version ends the weights, so that it answers. A shadow of another version stays."""
    split = registry.traffic.pop(model.name, None)
    if split and split.shadow not in (None, model.version):
        registry.traffic[model.name] = Split(shadow=split.shadow)


def review(registry: "Registry") -> None:
    """Keep shadows out of the server's process, and warn of a configured split that cannot be followed."""
    before = {subject for subject in registry.warnings if subject.startswith("traffic of ")}
    for subject in before:
        del registry.warnings[subject]
    for name, split in registry.traffic.items():
        if split.shadow and (shadow := registry.listed(name, split.shadow)):
            shadow.pool.move(IS_A_SHADOW, for_good=True)
        missing = [each for each in _versions(split) if registry.listed(name, each) is None]
        problem = f"it has no version {missing[0]}" if missing else _problem(registry, name, split)
        if problem and registry.started:
            subject = f"traffic of {name}"
            registry.warnings[subject] = f"The {subject} is not as it was set: {problem}"
            if subject not in before:
                log.warning("%s", registry.warnings[subject])


def choices(now: dict[str, Split], configured: dict[str, Split]) -> dict[str, TrafficChoice]:
    """What a snapshot must keep: where the API has departed from the configuration."""
    return {
        name: TrafficChoice(split=now.get(name), configured=configured.get(name))
        for name in sorted(now.keys() | configured.keys())
        if now.get(name) != configured.get(name)
    }


def restored(saved: dict[str, TrafficChoice], configured: dict[str, Split]) -> dict[str, Split]:
    """The API's choice holds until the configuration says something new about that model's traffic."""
    kept = {name: each.split for name, each in saved.items() if each.configured == configured.get(name)}
    return {name: split for name, split in (configured | kept).items() if split}


def _versions(split: Split) -> list[str]:
    return [*split.weights, *([split.shadow] if split.shadow else [])]


def _answering(registry: "Registry", name: str, split: Split) -> list[Model]:
    """Raises if the split names a version that is not there."""
    models = [registry.get(name, version) for version in _versions(split)]
    return [model for model in models if split.weights.get(model.version)]


def _problem(registry: "Registry", name: str, split: Split) -> str:
    shadow = registry.get(name, split.shadow) if split.shadow else None
    if shadow and not split.weights and registry.is_default(shadow):
        return f"{shadow.spec.label} answers the requests, so it cannot be their shadow"
    if shadow and shadow.spec.isolation == "thread":
        return f"{shadow.spec.label} has isolation = thread, and a shadow needs a process of its own"
    return ""


def _cannot_answer(models: list[Model]) -> str:
    for model in models:
        if model.pool.status is Status.IDLE:
            return f"{model.spec.label} cannot take traffic: it has no workers"
        if model.pool.status is Status.FAILED and (failure := model.pool.load_failure):
            return f"{model.spec.label} cannot take traffic: it failed to load: {failure.summary}"
    return ""
