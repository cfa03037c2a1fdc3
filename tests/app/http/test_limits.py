"""Past each limit there is a refusal that names it, from a server with far less memory than is offered."""

import contextlib
import json
import selectors
import struct
import zipfile
import zlib

import psutil
import pytest

from app.hosting.sockets import raise_open_file_limit
from tests.support.faulty import error_of
from tests.support.server import ECHO, Server, wait_for, write_mar
from tests.support.wire import connect, head, is_closed, read_response

MEMORY_CAP = 400 * 2**20
FLOOD_MIB = 1024
MIB = b"a" * 2**20
PATH = "/predictions/echo"
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def server():
    settings = {"upload_timeout": 1, "max_archive_size": 2**24, "max_archive_entries": 100}
    with Server(settings | {"max_response_size": 6_553_500}) as server:
        if psutil.LINUX:
            psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        server.deploy("echo", ECHO)
        server.deploy("v2", ECHO, config={"envelope": "kservev2"})
        yield server


@pytest.fixture(autouse=True)
def still_serves(server):
    yield
    assert server.predict("echo", content=b"alive").text == "alive"
    assert "MemoryError" not in server.log


def flood(sock, start, piece):
    """Send until the server hangs up. Return how many pieces went."""
    sock.sendall(start)
    sent = 0
    with contextlib.suppress(ConnectionError):
        while sent < FLOOD_MIB:
            sock.sendall(piece)
            sent += 1
    return sent


def test_a_body_at_the_limit_passes_and_one_byte_more_is_refused(server):
    assert len(server.predict("echo", content=bytes(6_553_500)).content) == 6_553_500
    assert "max_request_size (6553500" in error_of(server.predict("echo", content=bytes(6_553_501)), 413)


def test_a_body_that_never_says_its_size_is_cut_off_at_the_limit(server):
    with connect(server) as sock:
        start, piece = head(PATH, "Transfer-Encoding: chunked"), b"100000\r\n" + MIB + b"\r\n"
        sock.sendall(start + piece * 7)
        assert "max_request_size" in read_response(sock).body
        flood(sock, b"", piece)


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"GET /", MIB),
        (b"GET /ping HTTP/1.1\r\nX: ", MIB),
        (b"GET /ping HTTP/1.1\r\n", b"X: 12345678901\r\n" * 2**16),
        (head(PATH, "Transfer-Encoding: chunked") + b"0\r\nX: ", MIB),
    ],
    ids=["url", "one header", "many headers", "trailer"],
)
def test_endless_headers_are_cut_off(server, start, piece):
    with connect(server) as sock:
        assert flood(sock, start, piece) < 64  # What the sockets' buffers hold.


def test_large_headers_pass_and_too_large_ones_are_refused_by_name(server):
    assert server.client.get("/ping", headers={"cookie": "a" * 60_000}).status_code == 200
    with connect(server) as sock:
        sock.sendall(b"GET /ping HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a"))
        response = read_response(sock)
    assert response.status == 431 and "65536 bytes" in json.loads(response.body)["message"]


def test_a_slow_upload_is_refused_and_a_slow_head_is_hung_up_on(server):
    with connect(server) as silent, connect(server) as slow_head, connect(server) as slow_body:
        slow_head.sendall(b"POST /predictions/echo HTTP/1.1\r\nHo")
        slow_body.sendall(head(PATH, "Content-Length: 100") + b"some")
        response = read_response(slow_body)
        assert response.status == 408 and "upload_timeout (1 s)" in response.body
        slow_body.sendall(b"more")
        assert is_closed(silent) and is_closed(slow_head) and is_closed(slow_body)


def test_unfinished_uploads_are_limited_together_though_the_server_started_with_few_descriptors():
    server = Server({"max_request_size": 1000})
    server.command[:0] = ["sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh"]
    raise_open_file_limit()
    with server, selectors.DefaultSelector() as answered, contextlib.ExitStack() as sockets:
        server.deploy("echo", ECHO)
        for _ in range(257):
            answered.register(sock := sockets.enter_context(connect(server)), selectors.EVENT_READ)
            sock.sendall(head(PATH, "Content-Length: 1000") + bytes(999))
        ((refused, _),) = answered.select(30)
        assert "256 times max_request_size" in read_response(refused.fileobj).body
        assert server.predict("echo", content=b"").status_code == 200


def test_a_slow_model_is_not_taken_for_a_slow_client(deploy):
    assert deploy().answer("sleep", seconds=1.3, n=1)["n"] == 1


@pytest.mark.parametrize("kind", ["files", "data", "params"])
def test_a_thousand_fields_pass_and_one_more_is_refused(server, deploy, kind):
    model = deploy("def handle(data, context): return data and [len(data[0].keys() - {'body'})]")
    fields = {f"f{n}": "x" for n in range(1000)}
    assert server.predict(model.name, **{kind: fields}).json() == 1000
    assert "at most 1000" in error_of(server.predict(model.name, **{kind: fields | {"more": "x"}}), 400)


def test_a_parts_headers_are_limited(server):
    body = b"--b\r\nContent-Disposition: form-data; name=" + MIB + b"\r\n\r\n\r\n--b--"
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert "header size" in error_of(server.predict("echo", content=body, headers=headers), 400).lower()


def test_json_that_is_too_deep_stays_bytes_or_is_refused_where_the_server_must_read_it(server):
    body = b"[" * 3_000_000 + b"]" * 3_000_000
    assert server.predict("echo", content=body, headers=JSON).content == body
    refused = server.client.post("/v2/models/v2/infer", content=body, headers=JSON)
    assert refused.status_code == 400 and "not JSON" in refused.text
    assert "JSON" in error_of(server.admin.post("/models", content=body, headers=JSON), 400)


def test_a_compressed_body_is_limited_by_what_it_expands_to(server):
    packer = zlib.compressobj(wbits=31)
    first = packer.compress(MIB) + packer.flush(zlib.Z_FULL_FLUSH)
    body = first + (packer.compress(MIB) + packer.flush(zlib.Z_FULL_FLUSH)) * FLOOD_MIB
    response = server.client.post("/v2/models/v2/infer", content=body, headers={"content-encoding": "gzip"})
    assert response.status_code == 413 and "max_request_size" in response.text


@pytest.mark.parametrize("shape", [[10**6, 10**6], [10**12, 0], [1] * 33])
def test_a_tensors_shape_cannot_claim_memory(server, shape):
    inputs = [{"name": "x", "datatype": "FP32", "shape": shape, "data": []}]
    response = server.client.post("/v2/models/v2/infer", json={"inputs": inputs})
    assert response.status_code == 400 and "The tensor 'x' is malformed" in response.text


def test_a_reply_that_is_too_large_is_refused_by_name(deploy):
    model = deploy("def handle(data, context): return [bytes(6_553_501)]")
    assert "max_response_size is 6553500" in error_of(model.ask(), 500)


def test_an_archive_is_limited_by_what_it_unpacks_to_and_leaves_nothing(server):
    before = set(server.tmp.rglob("*"))
    with zipfile.ZipFile(write_mar(server.store / "big.mar", ECHO), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("weights", MIB * 17)
    write_mar(server.store / "many.mar", {f"f{n}": "" for n in range(101)})
    assert "max_archive_size" in error_of(server.register("big.mar"), 400)
    assert "max_archive_entries" in error_of(server.register("many.mar"), 400)
    wait_for(lambda: set(server.tmp.rglob("*")) == before, "the unpacked files to go", timeout=30)


def test_a_zips_list_of_entries_is_not_read_into_memory_past_the_limit(server):
    size = FLOOD_MIB * 2**20
    with (server.store / "listy.mar").open("wb") as file:
        file.write(b"PK")
        file.seek(size)  # A hole, which takes no disk.
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, 0, 0))
    assert "max_archive_entries" in error_of(server.register("listy.mar"), 400)


@pytest.mark.parametrize(
    ("config", "told"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "200000 values",
        ),
        ("a: " + "[" * 100 + "]" * 100, "64 levels"),
        ("#" * (2**20 + 1), "1048576 bytes"),
    ],
    ids=["aliases", "depth", "size"],
)
def test_a_models_configuration_is_limited(server, config, told):
    write_mar(server.store / "configured.mar", ECHO, config=config)
    assert told in error_of(server.register("configured.mar"), 400)


def test_the_queue_and_the_workers_are_limited(server, deploy, gate):
    model = deploy(jobQueueSize=3)
    with model.queued(gate, [{}] * 3):
        for _ in range(MEMORY_CAP // (6 * 2**20) + 1):
            assert "full at 3" in error_of(server.predict(model.name, content=MIB * 6), 503)
    assert "256" in error_of(server.admin.put("/models/echo", params={"min_worker": 10**6}), 400)
