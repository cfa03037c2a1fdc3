"""What `relight split` prints of the answer from /traffic/{model}."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from app.cli.output.terminal import plain

SHOWN_DIFFERENCES = 5


def describe_traffic(model: str, traffic: dict[str, Any]) -> Iterator[Text]:
    """The answer to a change has only the settings."""
    weights, shadow, versions = traffic["weights"], traffic.get("shadow"), traffic.get("versions", {})
    for version in dict.fromkeys([*weights, *versions, *filter(None, [shadow])]):
        found = versions.get(version, {})
        wanted = 100 * weights.get(version, 0) / sum(weights.values())
        share = f"{found.get('share', wanted):.4g}%"
        line = f"{model} {version}: {'shadow' if version == shadow else share}"
        if share != f"{wanted:.4g}%":
            line += f" (set to {wanted:.4g}%)"
        if found.get("reason"):
            line += f", {found['reason']}"
        if found.get("requests"):
            line += f", {found['requests']} {'copies' if version == shadow else 'requests'}"
            line += f", {found['errors']} failed ({100 * found['error_rate']:.3g}%)"
        if found.get("latency_ms"):
            line += f", {_latency(found['latency_ms'])}"
        yield plain(line, "yellow" if found.get("reason") or found.get("errors") else "")
    if (limit := traffic.get("max_error_rate")) is not None:
        window = traffic["min_requests"]
        yield plain(
            f"A version is rolled back if over {100 * limit:.4g}% of its last {window} requests fail."
        )
    if "comparison" in traffic:
        yield from _comparison(traffic["comparison"])
    for each in traffic.get("rolled_back", ()):
        when = f"{each['time'][:19]}Z"
        yield plain(f"{model} {each['version']} was rolled back at {when}: {each['reason']}.", "red")
    for warning in traffic.get("warnings", ()):
        yield plain(f"{warning}.", "red")


def _comparison(comparison: dict[str, Any]) -> Iterator[Text]:
    line = f"The shadow's answers: {comparison['same']} same, {comparison['different']} different"
    if reasons := comparison["not_compared"]:
        why = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in reasons.items())
        line += f", {sum(reasons.values())} not compared ({why})"
    yield plain(line, "yellow" if comparison["different"] else "")
    for side, latency in comparison["latency_ms"].items():
        if latency:
            yield plain(f"  {side:<6}  {_latency(latency)}")
    for each in comparison["largest"][:SHOWN_DIFFERENCES]:
        yield plain(f"  {each['request_id']}  {each['summary']}".replace("\n", "\\n"))


def _latency(latency: dict[str, float]) -> str:
    return f"p50 {latency['p50']:g} ms, p99 {latency['p99']:g} ms"
