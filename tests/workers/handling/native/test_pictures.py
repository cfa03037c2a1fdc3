"""The limit on pixels counts all of a request's pictures, and a refusal decodes none of them."""

import base64
import functools
import io
import json

import psutil
import pytest
from PIL import Image

from tests.app.http.test_memory import peak_bytes, reset_peak
from tests.support.server import Server

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux can cap another process")

RESERVED = 512 * 2**20
SIDE = 7000  # One such picture is within Pillow's limit, and two are not.
HANDLER = """
    from PIL.Image import Image
    from pydantic import BaseModel

    class Scan(BaseModel, arbitrary_types_allowed=True):
        page: Image

    def predict(
        *, front: Image | None = None, pages: list[Image] = [], scans: dict[str, Scan] = {}
    ) -> int:
        return bool(front) + len(pages) + len(scans)
"""
RESIZES = """
    import numpy as np
    from PIL.Image import Image

    class Model:
        def prepare(self, image: Image):
            return np.empty(2**26, np.uint8)

        def predict(self, batch):
            return [0] * len(batch)
"""


@functools.cache
def png(side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def text(side):
    return base64.b64encode(png(side)).decode()


def v2(name, files):
    """The files as one tensor of raw bytes."""
    raw = b"".join(len(file).to_bytes(4, "little") + file for file in files)
    tensor = {"name": name, "datatype": "BYTES", "shape": [len(files)]}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(raw)}}]}).encode()
    return {"content": header + raw, "headers": {"inference-header-content-length": str(len(header))}}


PLAIN, V1, V2 = "/predictions/pages", "/v1/models/pages:predict", "/v2/models/pages/infer"
# Each gives a path and a request, from a number of pictures and their side.
WAYS = {
    "a list": lambda n, side: (PLAIN, {"json": {"pages": [text(side)] * n}}),
    "nested models": lambda n, side: (
        PLAIN,
        {"json": {"scans": {i: {"page": text(side)} for i in range(n)}}},
    ),
    "two parameters": lambda n, side: (
        PLAIN,
        {"json": {"front": text(side), "pages": [text(side)] * (n - 1)}},
    ),
    "a form": lambda n, side: (PLAIN, {"files": [("pages", ("a.png", png(side)))] * n}),
    "instances": lambda n, side: (V1, {"json": {"instances": [{"front": text(side)}] * n}}),
    "a v2 list": lambda n, side: (V2, v2("pages", [png(side)] * n)),
    "v2 rows": lambda n, side: (V2, v2("front", [png(side)] * n)),
}


@pytest.fixture(scope="module")
def server():
    with Server({"isolation": "thread"}) as server:
        server.deploy("pages", HANDLER)
        server.deploy("resizes", RESIZES)
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + RESERVED, psutil.RLIM_INFINITY))
        yield server


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("way", WAYS)
def test_pictures_that_pass_the_limit_together_are_refused_undecoded(server, way, count):
    path, small = WAYS[way](count, 8)
    assert server.client.post(path, **small).status_code == 200
    before = reset_peak(server)
    response = server.client.post(path, **WAYS[way](count, SIDE)[1])
    assert response.is_client_error and f"more than {Image.MAX_IMAGE_PIXELS} pixels in all" in response.text
    assert peak_bytes(server) - before < 32 * 2**20


def test_tiny_pictures_count_for_what_prepare_makes_of_them(server):
    def post(count):
        return server.client.post("/v1/models/resizes:predict", json={"instances": [text(1)] * count})

    assert post(2).json() == {"predictions": [0, 0]}
    refused = post(100)
    assert (refused.status_code, "bytes as the model's inputs" in refused.text) == (400, True)


def test_the_setting_lifts_the_limit():
    source = """
        import PIL.Image

        PIL.Image.MAX_IMAGE_PIXELS = 100

        def predict(*, pages: list[PIL.Image.Image]) -> int:
            return len(pages)
    """
    with Server({"limit_max_image_pixels": False}) as server:
        server.deploy("pages", source)
        assert server.predict("pages", json={"pages": [text(20)] * 2}).json() == 2
