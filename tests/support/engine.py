"""A small OpenAI-style server, to run as an engine's command. A request's field `do` makes it misbehave.

It takes vLLM's flags for where to listen and for its key, so it can also stand in for that program.
"""

import argparse
import json
import os
import select
import signal
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def install_as(program, folder, script=__file__):
    """Returns a PATH on which that program is this server."""
    folder.mkdir(exist_ok=True)
    (folder / "engine.py").write_text(Path(__file__).read_text())
    search = [str(folder), str(Path(__file__).parents[2])]  # With -S it starts sooner, and finds no package.
    header = f"#!{sys.executable} -S\nimport sys; sys.path[:0] = {search!r}\n"
    (folder / program).write_text(header + Path(script).read_text())
    (folder / program).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


class Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    options = None
    health = 200

    def do_GET(self):
        known = ["/v1/models", *([] if self.options.no_health else ["/health"])]
        self.reply({"object": "list", "data": []}, self.health if self.path in known else 404)

    def do_POST(self):
        self.raw = self.rfile.read(int(self.headers["content-length"]))
        key = os.environ.get("VLLM_API_KEY")
        if key and self.headers["authorization"] != f"Bearer {key}":
            return self.reply({"error": {"message": "wrong key"}}, 401)
        return self.answer(json.loads(self.raw))

    def answer(self, asked):
        say("got", tag := asked.get("tag"))
        if asked.get("stream"):
            self.begin_stream()
            self.event({"pid": os.getpid()})
        match asked.get("do"):
            case "crash":
                say("assertion failed, with the key", os.environ.get("VLLM_API_KEY"))
                os._exit(3)
            case "hang":
                select.select([self.connection], [], [])
                return say("dropped", tag)
            case "hang up":
                return None
            case "wait":
                while not os.path.exists(asked["gate"]):
                    time.sleep(0.02)
                    if asked.get("stream"):
                        self.event({})
            case "sicken":
                Engine.health = 503
            case "deafen":
                Engine.do_GET = lambda self: threading.Event().wait()
            case "refuse":
                return self.reply(asked["with"], asked["status"], {"Retry-After": "7"})
        if asked.get("stream"):
            return self.end_stream()
        seen = {"path": self.path, "body": self.raw.decode(), "headers": dict(self.headers)}
        return self.reply(seen | {"pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ)})

    def reply(self, document, status=200, headers=None):
        body = json.dumps(document).encode()
        self.head(status, {"Content-Type": "application/json", "Content-Length": len(body)} | (headers or {}))
        self.wfile.write(body)

    def begin_stream(self):
        framing = {} if self.options.unframed else {"Transfer-Encoding": "chunked"}
        self.head(200, {"Content-Type": "text/event-stream"} | framing)

    def event(self, document):
        self.chunk(b"data: %s\n\n" % json.dumps(document).encode())

    def end_stream(self):
        self.chunk(b"data: [DONE]\n\n")
        self.chunk(b"")

    def chunk(self, data):
        self.wfile.write(data if self.options.unframed else b"%x\r\n%s\r\n" % (len(data), data))

    def head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def fork_sleeper(*, detached):
    """A detached one leaves both its process group and its parent, as a daemon does."""
    if not (pid := os.fork()):
        if detached:
            os.setsid()
            if os.fork():
                os._exit(0)
        os.close(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Event().wait()
    if detached:
        os.waitpid(pid, 0)


def main(handler=Engine):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--uds")
    parser.add_argument("--port", type=int)
    parser.add_argument("--hold-mb", type=int, default=0)
    parser.add_argument("--listen-after", help="a file that must exist first")
    for flag in "fail", "fork", "daemon", "clean-up", "no-health", "unframed":
        parser.add_argument(f"--{flag}", action="store_true")
    handler.options = options = parser.parse_known_args()[0]
    say("starting on", options.uds or options.port)
    if options.clean_up:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("cleaned up"))
    if options.fail:
        sys.exit("cannot read the weights")
    handler.weights = b"w" * options.hold_mb * 2**20
    for detached in [False] * options.fork + [True] * options.daemon:
        fork_sleeper(detached=detached)
    while options.listen_after and not os.path.exists(options.listen_after):
        time.sleep(0.02)
    kind = socketserver.UnixStreamServer if options.uds else socketserver.TCPServer
    server = type("Server", (socketserver.ThreadingMixIn, kind), {"request_queue_size": 128})
    server.daemon_threads = True
    server(options.uds or ("127.0.0.1", options.port), handler).serve_forever()


if __name__ == "__main__":
    main()
