"""Each parser that we wrote, as a function of bytes that raises only if the parser has a bug."""

import contextlib
import io
import json
import logging
import os
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

from app.archives.manifest import read_manifest, read_yaml
from app.archives.model_config import parse_model_config
from app.archives.unpack import Limits, unpack
from app.config.address import Address
from app.config.load import load_settings
from app.config.settings import Settings, SettingsError
from app.config.torchserve.files import format_properties, parse_properties
from app.config.torchserve.load import load_properties
from app.http.forms import MAX_FIELDS, parse_form
from app.metrics.declared import read_declared
from app.sources import urls
from app.workflows.spec import InvalidWorkflow, parse_spec
from workers.errors import BadRequest, InvalidModel
from workers.formats import codec, oip
from workers.handling.deaths import read_dump
from workers.handling.envelopes import arrays
from workers.handling.envelopes.instances import Instances
from workers.messages import Field, Request
from workers.placement.devices import Hardware
from workers.placement.rules import place
from workers.placement.scan import read_source
from workers.runners.process.output import OutputLog
from workers.spec import ModelSpec


class Target(NamedTuple):
    check: object
    seeds: list[bytes]  # Valid inputs, for mutation to start from.


TARGETS: dict[str, Target] = {}


def target(*seeds):
    def register(check):
        TARGETS[check.__name__] = Target(check, [s.encode() if isinstance(s, str) else s for s in seeds])
        return check

    return register


@contextlib.contextmanager
def saved(name, data):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder).resolve() / name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(data)
        yield file


def text_of(data):
    """As a variable or an argument would hold it."""
    return os.fsdecode(data)


@target("a=1\nb : two \\\n  more\n#c\nd\\u00e9\\ e\\t=\\ud83d\\ude00")
def properties(data):
    try:
        parsed = parse_properties(data.decode("latin-1"))
    except ValueError:
        return
    assert parse_properties(format_properties(parsed)) == parsed


@target(
    "inference_address=http://127.0.0.1:8080\ngrpc_inference_port=7070\nload_models=a=b.mar,all\n"
    "allowed_urls=file://.*\ndefault_workers_per_model=2\nmodel_store=$$STORE$$\nnumber_of_gpu=0",
    'models={"m": {"1.0": {"marName": "m.mar", "minWorkers": 1, "maxWorkers": 2, "batchSize": 4}}}',
    'model_snapshot={"models": {"m": {"1": {"marName": "m.mar", "relight": {"warmup": ["a"]}}}}, '
    '"workflows": [{"name": "w", "url": "w.war"}]}',
)
def config_properties(data):
    with saved("config.properties", data) as file, contextlib.suppress(SettingsError):
        load_properties(file, environ={"STORE": "."}, cwd=file.parent)


@target(
    'model_store = "."\nallowed_urls = ["a.*"]\nmanagement_address = "unix:/a"\nstate_dir = "~/s"\n'
    '[[models]]\nurl = "m.mar"\nwarmup = ["a"]\nconfig = { a = 1 }\n[model_overrides.m."1"]\nbatch_size = 2'
)
def config_toml(data):
    with saved("config.toml", data) as file, contextlib.suppress(SettingsError):
        load_settings(file, environ={})


@target(b"\x01a.mar, b=c.mar", b'\x02[{"url": "m.mar"}]', b'\x03{"m": {"1": {}}}', b"\x00.", b"\x081.5")
def variables(data):
    keys = list(Settings.model_fields)
    if data and b"\0" not in data[1:]:
        with saved("config.toml", b"") as file, contextlib.suppress(SettingsError):
            variable = f"RELIGHT_{keys[data[0] % len(keys)].upper()}"
            load_settings(file, environ={variable: text_of(data[1:])})


@target("http://127.0.0.1:8080", "https://[::1]/", "unix:///run/a.sock", "host:1")
def address(data):
    try:
        parsed = Address.parse(text_of(data))
    except ValueError:
        return
    assert Address.parse(str(parsed)) == parsed


@target("https://me:pw@example.test:8443/a/%2e%2e/m.mar?sig=1#x", "file:///store/m.mar")
def url(data):
    text = text_of(data)
    try:
        urls.check_form(text)
    except BadRequest:
        return
    if urls.is_url(text):
        urls.is_allowed(text, [".*"])
        assert "?" not in urls.public_url(text)
        assert Path(urls.file_name(text)).name == urls.file_name(text)


@target('{"runtime": "python", "model": {"modelName": "m", "modelVersion": 1.10, "handler": "h.py"}}')
def manifest(data):
    with saved("MAR-INF/MANIFEST.json", data) as file, contextlib.suppress(InvalidModel):
        assert isinstance(read_manifest(file.parent.parent).version, str)


@target(
    "minWorkers: 1\nmaxBatchDelay: 1.5\ndeviceType: GPU\ndeviceIds: [0, 1]\nwarmup: a.json\n"
    "torchrun: &t\n  nproc-per-node: 2\nhandler:\n  <<: *t\n  when: 2020-01-01\n  n: !!int '3'\n"
)
def model_config(data):
    with saved("model-config.yaml", data) as file, contextlib.suppress(InvalidModel):
        parse_model_config(read_yaml(file))


@target(
    "dimensions: [&m ModelName]\nmodel_metrics:\n  gauge:\n  - {name: T, unit: !!str ms, dimensions: [*m]}"
)
def metrics_config(data):
    with saved("metrics.yaml", data) as file, contextlib.suppress(SettingsError):
        read_declared(file)


@target(
    "models:\n  min-workers: 1\n  timeout-ms: 500\n  a: {url: a.mar, batch-size: 4, retry-attempts: 0}\n"
    "  b: &b {url: b.mar}\n  c: *b\ndag:\n  first: [a, b]\n  a: last\n  b: [last, 7]\n  last:\n"
)
def workflow_spec(data):
    with saved("spec.yaml", data) as file, contextlib.suppress(InvalidModel, InvalidWorkflow):
        spec = parse_spec(read_yaml(file))
        order = list(spec.nodes)
        assert spec.leaves and [node for node in spec.nodes.values() if not node.parents] == [spec.start]
        for node in spec.nodes.values():
            assert all(order.index(node.name) < order.index(child) for child in node.children)


def _archives():
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a/b.py"), "x = 1", zipfile.ZIP_DEFLATED)
        link = zipfile.ZipInfo("link")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, "a/b.py")
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w") as archive:
        link = tarfile.TarInfo("a/\xe9")
        link.type, link.linkname = tarfile.SYMTYPE, "b"
        archive.addfile(link)
    return zipped.getvalue(), tarred.getvalue()[:2048]


@target(*_archives())
def archive(data):
    with saved("m.mar", data) as file:
        (out := file.with_name("out")).mkdir()
        with contextlib.suppress(InvalidModel), warnings.catch_warnings(action="ignore"):
            unpack(file, out, Limits(2**20, 100))
        assert sorted(os.listdir(file.parent)) == ["m.mar", "out"]


@target(
    b"multipart/form-data; boundary=b\n--b\r\n"
    b"Content-Disposition: form-data; name=\"data\"; filename*=utf-8''a\r\nContent-Type: text/plain\r\n\r\n"
    b"hi\r\n--b\r\ncontent-disposition: form-data; name=n\r\n\r\n\r\n--b--",
    b"application/x-www-form-urlencoded\na=1&b=%ff+x&c",
    b'application/x-www-form-urlencoded\n{"a": 1}',
)
def form(data):
    content_type, _, body = data.partition(b"\n")
    with contextlib.suppress(BadRequest):
        fields = parse_form(body, content_type.decode("latin-1"))
        assert len(fields) <= MAX_FIELDS and sum(len(field.data) for field in fields) <= len(body)


@target('{"a": [1, -0.0, 1e-7, 1e22, 18446744073709551616, NaN, "\\u00e9\\ud83d", null, {}], "a\\n": true}')
def json_body(data):
    value = codec.decode(Field("body", data, "application/json"))
    if isinstance(value, bytearray):
        with contextlib.suppress(ValueError, RecursionError):
            raise AssertionError(f"json reads it as {json.loads(data)!r}")
        return
    with contextlib.suppress(RecursionError):
        assert codec.encode([value], keep_nan=True)[0] == json.dumps([json.loads(data)], indent=2).encode()


@target(
    b'{"inputs": [{"name": "a", "datatype": "FP16", "shape": [2, -1], "data": [[1, 2], [3, 4]]}], '
    b'"outputs": [{"name": "o", "parameters": {"binary_data": true}}], "id": 1}',
    b'{"inputs": [{"name": "a", "datatype": "BYTES", "shape": [1], "data": ["x"]}, '
    b'{"name": "b", "datatype": "BOOL", "shape": [], "data": [true]}]}',
    b'{"inputs": [{"name": "a", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 5}}, '
    b'{"name": "b", "datatype": "BF16", "shape": [1], "parameters": {"binary_data_size": 2}}]}\n\1\0\0\0x12',
)
def v2_tensors(data):
    header, _, raw = data.partition(b"\n")
    with contextlib.suppress(BadRequest):
        message = oip.parse(*oip.split(header + raw, b"%d" % len(header)), "inputs")
        for tensor in message.tensors:
            assert list(arrays.to_numpy(tensor).shape) == tensor.shape
            arrays.to_nested(tensor)


@target('{"instances": [{"b64": "aGk="}, {"data": {"b64": "-_\\n8"}}, [1]], "parameters": {}}')
def instances(data):
    with contextlib.suppress(BadRequest):
        Instances(Request("id", [Field("body", data, "application/json")]), decode_b64=True)


@target(
    "import os, sys as s, a.b\nfrom . import x\nfrom ..y import *\ns.path.insert(0, os.getcwd())\n"
    "def handle(data, context):\n  del os.environ['handler']\n  open('a', weights_only=1).read()\n"
)
def handler_source(data):
    with saved("handler.py", data) as file, warnings.catch_warnings(action="ignore"):
        spec = ModelSpec(name="m", model_dir=file.parent, handler="handler.py")
        assert place(spec, read_source(spec), "cpu", Hardware(1), own_cwd=False).reason


@target(b"\x1e20 id-1\x1fa\x1db\n50%\r100%\nnative \xff\x1e30 \x1fwarning")
def child_output(data):
    logging.disable()
    try:
        output = OutputLog({})
        output.feed(data)
        output.flush()
    finally:
        logging.disable(logging.NOTSET)


@target(
    'Fatal Python error: x\n\nCurrent thread 0x1 (most recent call first):\n  File "/m/h.py", line 3 in f\n'
)
def stack_dump(data):
    read_dump(data.decode(errors="replace"), Path("/m"))
