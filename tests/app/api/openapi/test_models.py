"""Each model's own operation in /openapi.json."""

import jsonschema
import pytest

from tests.support.server import KEY, Server, free_port, write_mar

TYPES = """
    import enum
    from pydantic import BaseModel, Field

    class Tone(enum.Enum):
        LOW = "low"

    class Part(BaseModel):
        tone: Tone
        weight: float = Field(gt=0, le=1)

    class In(BaseModel):
        parts: list[Part] = Field(min_length=2)
"""
HANDLERS = {
    "records": """
        from types_here import In, Part
        def predict(batch: list[In]) -> list[Part]:
            "The first part."
            return [item.parts[0] for item in batch]
    """,
    "method": """
        from typing import Annotated, Literal
        import pydantic
        Count = Annotated[int, pydantic.Field(ge=5)]
        class Service:
            def load(self): ...
            async def predict(self, k: Count, way: Literal["a", "b"]) -> list[str]:
                return [way] * k
    """,
    "picture": "from PIL import Image\ndef predict(image: Image, size: int = 2) -> Image: return image",
    "stream": "from collections.abc import Iterator\ndef predict(text: str) -> Iterator[str]: yield text",
}


def operation_of(document, name):
    return document["paths"].get(f"/predictions/{name}", {}).get("post")


@pytest.mark.parametrize("name", HANDLERS)
def test_a_model_is_described_once_it_has_loaded_and_its_example_works(server, name):
    write_mar(server.store / f"{name}.mar", {"handler.py": HANDLERS[name], "types_here.py": TYPES})
    server.register(f"{name}.mar", initial_workers=0)
    assert operation_of(server.client.get("/openapi.json").json(), name) is None
    assert server.describe(name)["workers"] == []
    server.admin.put(f"/models/{name}", params={"min_worker": 1, "synchronous": True})
    document = server.client.get("/openapi.json").json()

    operation = operation_of(document, name)
    takes = operation["requestBody"]["content"]["application/json"]
    jsonschema.validate(takes["example"], takes["schema"] | {"components": document["components"]})
    reply = server.predict(name, json=takes["example"])
    media_type = reply.raise_for_status().headers["content-type"].partition(";")[0]
    schema = operation["responses"]["200"]["content"][media_type]["schema"]
    if media_type == "application/json":
        jsonschema.validate(reply.json(), schema | {"components": document["components"]})


def test_describing_a_model_runs_none_of_its_code(server, gate):
    source = f"def mark(): return open({str(gate)!r}, 'w')\nmark()\ndef predict(n: int, m: int = mark()): ..."
    write_mar(server.store / "idle.mar", source)
    server.register("idle.mar", initial_workers=0)
    assert operation_of(server.client.get("/openapi.json").json(), "idle") is None
    assert not gate.exists()


def test_only_a_caller_that_may_list_the_models_sees_them():
    server = Server({"inference_key": "for-clients", "metrics_address": f"http://127.0.0.1:{free_port()}"})
    write_mar(server.store / "secret.mar", HANDLERS["stream"])
    with server:
        seen = {
            key: "secret"
            in server.client.get("/openapi.json", headers={"authorization": f"Bearer {key}"}).text
            for key in ("wrong", "for-clients", KEY)
        }
        assert "secret" not in server.client.get(f"{server.settings['metrics_address']}/openapi.json").text
    assert seen == {"wrong": False, "for-clients": True, KEY: True}
