"""Compare constrained replies with plain ones on a running server: python -m benchmarks.constrained URL MODEL

URL is the root of an OpenAI-style API, such as http://127.0.0.1:8000/v1.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

NEW_TOKENS, TURNS = 96, 5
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
KINDS = {
    "plain": {},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _CITIES}}},
    "tool": {
        "tools": [{"type": "function", "function": {"name": "save", "parameters": _CITIES}}],
        "tool_choice": "required",
    },
}


def tokens_a_second(client: httpx.Client, model: str, clients: int, more: dict) -> float:
    def ask(number: int) -> int:
        messages = [{"role": "user", "content": f"Describe {10 + number} cities, each at length."}]
        asked = {"model": model, "messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
        reply = client.post("chat/completions", json=asked | more).raise_for_status()
        return reply.json()["usage"]["completion_tokens"]

    started = time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(ask, range(clients))) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model", help="its name on the server")
    arguments = parser.parse_args()
    with httpx.Client(base_url=arguments.url, timeout=600, trust_env=False) as client:
        for clients in 1, 16:
            # The kinds take turns, since a machine drifts. The first turn only fills the cache of prompts.
            _, *turns = (
                {
                    kind: tokens_a_second(client, arguments.model, clients, more)
                    for kind, more in KINDS.items()
                }
                for _ in range(1 + TURNS)
            )
            for kind in KINDS:
                rate = statistics.median(turn[kind] for turn in turns)
                share = statistics.median(turn[kind] / turn["plain"] for turn in turns)
                print(f"{clients} at once, {kind}: {rate:.1f} tokens/s, {share:.2f} of plain")


if __name__ == "__main__":
    main()
