"""Count the instructions that an echo costs the process with the worker, direct and forwarded.

Run it as `python -m benchmarks.forwarding`. It needs valgrind, and unlike a timing it can share the machine.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from benchmarks import inputs

CONNECTIONS, ROUNDS = 32, 60
PORT = 18_731

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "--quiet", "--tool=callgrind", "--trace-children=yes", "--instr-atstart=no"]
        serve = [
            Path(sys.executable).with_name("relight"),
            "serve",
            inputs.archive("echo"),
            "--processes",
            "2",
        ]
        command = [
            *valgrind,
            "--fair-sched=yes",
            f"--callgrind-out-file={folder}/callgrind.out.%p",
            *map(str, serve),
            "--port",
            str(PORT),
            "--log-level",
            "error",
        ]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                pid = _worker_pid()
                here, there = _connections(pid)
                costs = [_cost(Path(folder), pid, connections) for connections in (here, there)]
            finally:
                server.terminate()
    direct, forwarded = costs
    print(f"Direct: {direct:,.0f}. Forwarded: {forwarded:,.0f}, which is {forwarded / direct:.2f} of that.")


def _worker_pid() -> int:
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        try:
            _direct.open(f"http://127.0.0.1:{PORT}/readyz").close()
            with _direct.open(f"http://127.0.0.1:{PORT}/models/echo") as response:
                return int(json.load(response)[0]["workers"][0]["pid"])
        except OSError:
            time.sleep(1)
    raise TimeoutError("the server did not become ready")


def _connections(pid: int) -> tuple[list[socket.socket], list[socket.socket]]:
    """Those that this process took, and those that the other did."""
    here: list[socket.socket] = []
    there: list[socket.socket] = []
    while min(len(here), len(there)) < CONNECTIONS:
        _round([connection := socket.create_connection(("127.0.0.1", PORT))])
        peers = {each.raddr for each in psutil.Process(pid).net_connections()}
        (here if connection.getsockname() in peers else there).append(connection)
    return here[:CONNECTIONS], there[:CONNECTIONS]


def _round(connections: list[socket.socket]) -> None:
    body = inputs.ECHO.bodies[0]
    head = b"POST /predictions/echo HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    for connection in connections:
        connection.sendall(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
    for connection in connections:
        if not (reply := connection.recv(65536)).startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the server answered {reply!r}")


def _cost(folder: Path, pid: int, connections: list[socket.socket]) -> float:
    def control(option: str) -> None:
        subprocess.run(["callgrind_control", option, str(pid)], check=True, capture_output=True)

    control("--instr=on")
    for _ in range(5):
        _round(connections)
    control("--zero")
    for _ in range(ROUNDS):
        _round(connections)
    control("--dump")
    dump = max(folder.glob(f"callgrind.out.{pid}.*"))
    return int(re.findall(r"^totals: (\d+)", dump.read_text(), re.MULTILINE)[0]) / (ROUNDS * CONNECTIONS)


if __name__ == "__main__":
    main()
