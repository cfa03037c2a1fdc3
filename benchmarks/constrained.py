"""Compare constrained replies with plain ones on a running server: python -m benchmarks.constrained URL MODEL

URL is the root of an OpenAI-style API, such as http://127.0.0.1:8000/v1.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx

NEW_TOKENS, TURNS = 40, 15
_CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "population": {"type": "integer", "minimum": 0, "maximum": 10**8},
        "size": {"enum": ["small", "large"]},
        "description": {"type": "string"},
    },
    "required": ["name", "population", "size", "description"],
    "additionalProperties": False,
}
_CITIES = {
    "type": "object",
    "properties": {"cities": {"type": "array", "items": _CITY, "minItems": 10}},
    "required": ["cities"],
}
_TOOL = {"type": "function", "function": {"name": "save", "parameters": _CITIES}}
# Each kind's request, and the plain one that it is compared with. A tool makes the prompt longer, which
# slows every step, so its plain request is given a prompt of about that length.
KINDS = {
    "schema": ({"response_format": {"type": "json_schema", "json_schema": {"schema": _CITIES}}}, ""),
    "tool": (
        {"tools": [_TOOL], "tool_choice": "required"},
        "You write long and full answers. " * 27,
    ),
}


def tokens_a_second(client: httpx.Client, model: str, clients: int, more: dict, system: str = "") -> float:
    def ask(number: int) -> int:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append(
            {
                "role": "user",
                "content": f"Describe {10 + number} cities, each at length, starting with Paris.",
            }
        )
        asked = {"model": model, "messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
        reply = client.post("chat/completions", json=asked | more).raise_for_status()
        if (tokens := reply.json()["usage"]["completion_tokens"]) < NEW_TOKENS:
            raise SystemExit("A reply ended early, so its steps were emptier than those of the other kind")
        return tokens

    started = time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(ask, range(clients))) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model", help="its name on the server")
    arguments = parser.parse_args()
    with httpx.Client(base_url=arguments.url, timeout=600, trust_env=False) as client:
        for clients, (kind, (more, system)) in itertools.product((1, 16), KINDS.items()):
            measure = partial(tokens_a_second, client, arguments.model, clients)
            # The two take turns, since a machine drifts. The first turn only fills the cache of prompts.
            _, *turns = ((measure(more), measure({}, system)) for _ in range(1 + TURNS))
            ours, plain = map(statistics.median, zip(*turns, strict=True))
            share = statistics.median(one / other for one, other in turns)
            print(
                f"{clients} at once, {kind}: {ours:.1f} tokens/s, plain {plain:.1f}, a share of {share:.2f}"
            )


if __name__ == "__main__":
    main()
