"""What `GET /traffic/{model}`, the console and the metrics say about a split.

`secrets` is for holders of the management key. It adds a reply's keys and values, which are clients' data.
"""

import json
from collections.abc import Iterator

from app.failures.stored import timestamp
from app.metrics.store import Reading
from app.registry.registry import Registry
from app.registry.traffic import why_not_answering
from app.service.documents import Document, plain_number
from app.service.rollouts.differences import Difference, Path
from app.service.rollouts.tally import Counts, Example, Tally
from app.service.rollouts.watch import Rollouts

REPORTED = ("since", "versions", "comparison", "rolled_back", "warnings")  # The keys that are no settings.

_WORDS = {
    "top": "has another top score",
    "keys": "has other keys",
    "length": "has another length",
    "value": "differs",
}


def settings_of(registry: Registry, name: str) -> Document:
    """The split as `PUT` takes it. Raises ServingError if there is no such model."""
    default, split = registry.get(name), registry.traffic.get(name)
    weights = (split and split.weights) or {default.version: 100}
    document = split.model_dump(exclude_defaults=True, exclude={"weights"}) if split else {}
    if split and split.max_error_rate is not None:
        document["min_requests"] = split.min_requests
    return {"weights": {version: plain_number(weight) for version, weight in weights.items()}} | document


def of_model(rollouts: Rollouts, name: str, *, secrets: bool) -> Document:
    registry = rollouts.registry
    document, period = settings_of(registry, name), registry.periods.get(name)
    if period is None and name not in registry.rollbacks:
        return document
    tally, shadow = rollouts.tally(name) if period else Tally(1), document.get("shadow")
    document["versions"] = {
        version: {
            "role": "shadow" if version == shadow else "live",
            "share": plain_number(round(share, 4)),
            "reason": why_not_answering(registry, name, version) or None,
            **_counts(tally.versions[version]),
            **({"skipped": tally.results["skipped"]} if version == shadow else {}),
        }
        for version, share in _shares(registry, name, document["weights"], shadow).items()
    }
    if period:
        document["since"] = timestamp(period.time)
    if shadow:
        document["comparison"] = _comparison(tally, secrets)
    if rollbacks := registry.rollbacks.get(name):
        document["rolled_back"] = [each.model_dump() | {"time": timestamp(each.time)} for each in rollbacks]
    if period and (warnings := rollouts.warnings(name)):
        document["warnings"] = warnings
    return document


def of_all(rollouts: Rollouts, *, secrets: bool) -> list[Document]:
    """For each registered model that has a split, or was rolled back."""
    registry = rollouts.registry
    names = sorted(registry.traffic.keys() | registry.rollbacks.keys()) if registry.started else []
    listed = filter(registry.listed_versions, names)
    return [{"name": name, **of_model(rollouts, name, secrets=secrets)} for name in listed]


def readings(rollouts: Rollouts) -> Iterator[Reading]:
    for document in of_all(rollouts, secrets=False):
        name, rolled_back = document["name"], [each["version"] for each in document.get("rolled_back", ())]
        for version in dict.fromkeys([*document.get("versions", ()), *rolled_back]):
            labels = ("model_name", name), ("model_version", version)
            yield Reading("relight_rolled_back", labels, int(version in rolled_back))
            if version == document.get("shadow") and name in rollouts.registry.periods:
                amount = _roughly(rollouts.tally(name).largest_amount)
                yield Reading("relight_shadow_largest_difference", labels, amount)


def _shares(registry: Registry, name: str, weights: dict[str, float], shadow: str | None) -> dict[str, float]:
    """In percent, as `traffic.choose` deals the requests out just now."""
    able = {each: weight for each, weight in weights.items() if not why_not_answering(registry, name, each)}
    if not any(able.values()):
        able = {registry.get(name).version: 1}
    shares = {version: 100 * weight / sum(able.values()) for version, weight in able.items()}
    return dict.fromkeys([*weights, *filter(None, [shadow])], 0.0) | shares


def _counts(counts: Counts) -> Document:
    return {
        "requests": counts.requests,
        "errors": counts.errors,
        "error_rate": counts.errors / counts.requests if counts.requests else None,
        "latency_ms": counts.latency.in_ms(),
    }


def _comparison(tally: Tally, secrets: bool) -> Document:
    others = dict(tally.results)
    return {
        "same": others.pop("same", 0),
        "different": others.pop("different", 0),
        "not_compared": others,
        "latency_ms": {side: latency.in_ms() for side, latency in tally.latencies.items()},
        "largest": [_example(each, secrets) for each in tally.largest],
    }


def _example(example: Example, secrets: bool) -> Document:
    found, where = example.difference, _where(example.difference.path, secrets)
    shows_values = secrets or found.kind == "status"
    return {
        "request_id": example.request_id,
        "version": example.version,
        "where": where,
        "kind": found.kind,
        "amount": found.amount if secrets or found.amount is None else _roughly(found.amount),
        **({} if found.cosine is None else {"cosine": round(found.cosine, 6)}),
        **({"live": found.one, "shadow": found.other} if shows_values else {}),
        "summary": _summary(found, where, shows_values),
    }


def _summary(found: Difference, where: str, shows_values: bool) -> str:
    if found.kind == "status":
        said = "the status differs"
    else:
        said = f"{where} {_WORDS.get(found.kind) or f'differs by {found.amount:.3g}'}"
    if found.cosine is not None:
        said += f", in a vector whose cosine is {found.cosine:.4f}"
    if found.kind == "keys":  # They are spelt as lists already.
        return f"{said}: it lacks {found.one}, and adds {found.other}" if shows_values else said
    one, other = (json.dumps(each, ensure_ascii=False) for each in (found.one, found.other))
    return f"{said}: {one} became {other}" if shows_values else said


def _where(path: Path, secrets: bool) -> str:
    """As JSONPath. A key may be a client's own word, so without `secrets` each is a star."""

    def step(key: str | int) -> str:
        if isinstance(key, int):
            return f"[{key}]"
        if not secrets:
            return ".*"
        return f".{key}" if key.isidentifier() else f"[{json.dumps(key, ensure_ascii=False)}]"

    return "$" + "".join(map(step, path))


def _roughly(amount: float) -> float:
    """If one side was 0, the whole amount would be the other's value."""
    return min(float(f"{amount:.3g}"), 1e308)
