"""Measure what further adapters on one base cost: python -m benchmarks.adapters"""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import httpx
import peft
import transformers

from benchmarks import generation
from benchmarks.servers import RELIGHT, serving

CHAT, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
NAMES = ("one", "two", "three")
CLIENTS = 8


def save_adapters(root: Path, kind: type, base: str, task_type: str) -> dict[str, str]:
    """Of rank 8, on every linear layer. They are not trained, so all write as much as the base does."""
    for name in NAMES:
        settings = peft.LoraConfig(r=8, target_modules="all-linear", task_type=task_type)
        peft.get_peft_model(kind.from_pretrained(base), settings).save_pretrained(root / name)
    return {name: str(root / name) for name in NAMES}


def measure(label: str, tables: dict[str, dict], names: tuple[str, ...], *, generates: bool) -> None:
    with (
        serving(RELIGHT, tables) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{server.port}/v1",
            timeout=600,
            trust_env=False,
            transport=httpx.HTTPTransport(retries=10),  # Until the server listens.
        ) as client,
    ):
        for name in names:
            body = {"inputs": "Hello", "parameters": {"max_new_tokens": 2} if generates else {}}
            client.post(client.base_url.join(f"/hf/{name}"), json=body).raise_for_status()
        print(f"{label}: {server.memory_mb():.0f} MiB")
        if generates:
            turns = itertools.cycle([partial(generation.complete, client, name) for name in names])
            rate = generation.throughput(lambda *asked: next(turns)(*asked), CLIENTS, 2 * CLIENTS)
            print(f"  {CLIENTS} clients: {rate}")


def main() -> None:
    for base, kind, task_type in (
        (ENCODER, transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
        (CHAT, transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    ):
        with tempfile.TemporaryDirectory() as root:
            folders = save_adapters(Path(root), kind, base, task_type)
            run = partial(measure, generates=base == CHAT)
            print(base)
            run("One adapter", {"one": {"url": folders["one"]}}, NAMES[:1])
            for isolation in "auto", "thread":
                tables = {name: {"url": folders[name], "isolation": isolation} for name in NAMES}
                run(f"Three models, isolation {isolation}", tables, NAMES)
            if base == CHAT:
                listing = {"url": f"hf:{base}", "config": {"hub": {"adapters": folders}}}
                run("Three on one engine", {"chat": listing}, NAMES)
                run("The base alone", {"chat": {"url": f"hf:{base}"}}, ("chat",))


if __name__ == "__main__":
    main()
