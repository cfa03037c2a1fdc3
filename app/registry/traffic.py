"""Changing `registry.traffic`, and carrying it over a restart."""

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from app.config.split import Rollback, Split, TrafficChoice
from app.registry.errors import Conflict
from app.registry.model import Model
from workers.failures import LoadFailed
from workers.pools.pool import Status

if TYPE_CHECKING:
    from app.registry.registry import Registry

log = logging.getLogger("relight.registry")

IS_A_SHADOW = "it is a shadow, which must not be able to stall or crash the server"


@dataclass(frozen=True, eq=False)
class Period:
    """A time in which neither a model's split nor its versions have changed. Counts belong to one."""

    split: Split
    versions: dict[str, float]  # When each was registered.
    began: float  # By `time.monotonic`.
    time: float  # The same, in seconds since the epoch.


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
    registry.rollbacks.pop(name, None)
    registry.periods.pop(name, None)  # Even the same split is counted afresh.
    log.info("The traffic of %s is now: %s", name, split or "all to the default version")
    registry.changed()


def roll_back(registry: "Registry", name: str, rollback: Rollback) -> None:
    """Take a version out of the split, and keep the reason until the split is next set or ended."""
    split, default = registry.traffic.pop(name).without(rollback.version), registry.get(name).version
    if split and all(version == default for version, weight in split.weights.items() if weight):
        split = split.reduced_to({}, None if split.shadow == default else split.shadow)
    if split:
        registry.traffic[name] = split
    registry.rollbacks.setdefault(name, []).append(rollback)
    log.error("Rolled back, because %s", rollback.reason, extra={"model": f"{name}/{rollback.version}"})
    registry.changed()


def why_not_answering(registry: "Registry", name: str, version: str) -> str:
    """Why a version's share goes to the others just now, or nothing."""
    if (model := registry.listed(name, version)) is None:
        return "it is not registered"
    return {Status.IDLE: "it has no workers", Status.FAILED: "it failed to load"}.get(model.pool.status, "")


def follow_reload(registry: "Registry", model: Model) -> None:
    """The counts of its old code say nothing about the new."""
    if (period := registry.periods.get(model.name)) and model.version in period.versions:
        del registry.periods[model.name]
        registry.changed()


def follow_default(registry: "Registry", model: Model) -> None:
    """A new default version ends the weights, so that it answers. A shadow of another version stays."""
    split = registry.traffic.pop(model.name, None)
    registry.rollbacks.pop(model.name, None)
    if split and split.shadow != model.version and (rest := split.reduced_to({}, split.shadow)):
        registry.traffic[model.name] = rest


def review(registry: "Registry") -> None:
    """Keep shadows out of the server's process, and warn of a configured split that cannot be followed."""
    before = {subject for subject in registry.warnings if subject.startswith("traffic of ")}
    for subject in before:
        del registry.warnings[subject]
    registry.periods = {name: _period(registry, name, split) for name, split in registry.traffic.items()}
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


def choices(registry: "Registry") -> dict[str, TrafficChoice]:
    """What a snapshot must keep: where the API or a rollback has departed from the configuration."""
    now, configured, rollbacks = registry.traffic, registry.settings.traffic, registry.rollbacks
    return {
        name: TrafficChoice(
            split=now.get(name), configured=configured.get(name), rollbacks=rollbacks.get(name, [])
        )
        for name in sorted({*now, *configured, *rollbacks})
        if now.get(name) != configured.get(name) or name in rollbacks
    }


def restore(registry: "Registry", saved: dict[str, TrafficChoice]) -> None:
    """What was saved holds until the configuration says something new about that model's traffic."""
    configured = registry.settings.traffic
    kept = {name: each for name, each in saved.items() if each.configured == configured.get(name)}
    splits = configured | {name: each.split for name, each in kept.items()}
    registry.traffic = {name: split for name, split in splits.items() if split}
    registry.rollbacks = {name: list(each.rollbacks) for name, each in kept.items() if each.rollbacks}
    for name, rollbacks in registry.rollbacks.items():
        for each in rollbacks:
            log.warning(
                "Still rolled back, because %s", each.reason, extra={"model": f"{name}/{each.version}"}
            )


def _period(registry: "Registry", name: str, split: Split) -> Period:
    versions = {
        model.version: model.opened_at
        for model in registry.listed_versions(name)
        if model.version in _versions(split) or (registry.is_default(model) and not split.weights)
    }
    last = registry.periods.get(name)
    if last and (last.split, last.versions) == (split, versions):
        return last
    return Period(split, versions, time.monotonic(), time.time())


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
