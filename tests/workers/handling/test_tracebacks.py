"""Some code knows our files by name. These fail if a file moves and such a name does not."""

import importlib.util
import re
import sys
import textwrap

import pytest

from ts._optimize.optimizer import OUR_HANDLERS
from workers.handling.handler import Handler
from workers.messages import Field, Request
from workers.scheduling.warmup import NoClients
from workers.spec import ModelSpec

CLASS = "class Own:\n    def initialize(self, context): pass\n    def handle(self, rows, context): 1 / 0"
STREAMS = """
    from ts.handler_utils.utils import send_intermediate_predict_response as send

    def handle(rows, context):
        return rows and send([object()], context.request_ids, "", 200, context)
"""


@pytest.mark.parametrize(
    ("source", "settings", "function"),
    [
        ("1 / 0", {}, "<module>"),
        ("def load(): 1 / 0\ndef predict(batch): ...", {}, "load"),
        ("def predict(batch): 1 / 0", {}, "predict"),
        ("def predict(n: int): yield 1 / 0", {}, "predict"),
        ("async def predict(n: int): 1 / 0", {}, "predict"),
        (CLASS, {}, "handle"),
        (CLASS, {"envelope": "json"}, "handle"),
        (STREAMS, {}, "handle"),
    ],
)
def test_a_traceback_starts_at_the_handlers_own_frame(tmp_path, monkeypatch, source, settings, function):
    (file := tmp_path / "raising_handler.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    handler = Handler(ModelSpec(name="m", model_dir=tmp_path, handler=file.name, **settings), "cpu", None)
    body = Field("body", b'{"instances": [1]}' if settings else b"1", "application/json")
    outcome = handler.load(1)
    outcome = outcome if outcome.fault else handler.run([Request("r", [body])], NoClients(), 1)
    sys.modules.pop(file.stem, None)
    failure = (outcome.fault or outcome.results[0]).failure
    last = failure.traceback.rpartition("Traceback")[2]  # Any before it are its causes.
    assert re.search(r'File "(.+)", line \d+, in (.+)', last).groups() == (str(file), function)
    assert failure.location.startswith(str(file))


@pytest.mark.parametrize("prefix", OUR_HANDLERS)
def test_the_packages_of_our_own_handlers_exist(prefix):
    assert importlib.util.find_spec(prefix.removesuffix("."))
