"""A server of several processes, and connections to a chosen one."""

import contextlib
import json

import psutil

from tests.app.cli.commands import SHOUT, Serve
from tests.support.server import KEY, wait_for
from tests.support.wire import connect, head, read_response


class Several(Serve):
    """`relight serve --processes 3`, with a connection to any process that a test chooses."""

    def __init__(self, env=None, **settings):
        super().__init__(
            "shout.py", "--processes", "3", files={"shout.py": SHOUT}, settings=settings, env=env
        )
        self.settings["model_store"] = self.store

    def pids(self):
        """By index, so the owner's comes first."""

        def find():
            commands = {process.pid: process.cmdline() for process in self.server_processes()}
            found = {int(words[-4]): pid for pid, words in commands.items() if "app.cli.supervised" in words}
            return len(found) == 3 and [found[index] for index in range(3)]

        return wait_for(find, "three processes")

    @contextlib.contextmanager
    def lines(self):
        """A connection to each process, by index."""
        pids, found = self.pids(), {}

        def connect_another():
            sock = stack.enter_context(connect(self))
            line = Line(sock)
            line.call("GET", "/livez")
            port = sock.getsockname()[1]
            for index, pid in enumerate(pids):
                if any(
                    each.raddr and each.raddr.port == port for each in psutil.Process(pid).net_connections()
                ):
                    found.setdefault(index, line)
            return len(found) == 3

        with contextlib.ExitStack() as stack:
            wait_for(connect_another, "a connection to each process")
            yield [found[index] for index in range(3)]


class Line:
    def __init__(self, sock):
        self.sock = sock

    def send(self, method, path, document=None, key=KEY, headers=None):
        body = b"" if document is None else json.dumps(document).encode()
        usual = {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            "Authorization": f"Bearer {key}",
        }
        fields = (f"{name}: {value}" for name, value in (usual | (headers or {})).items())
        self.sock.sendall(head(path, *fields, method=method) + body)

    def call(self, *args, **options):
        self.send(*args, **options)
        return read_response(self.sock)

    def json(self, *args, **options):
        response = self.call(*args, **options)
        assert response.status == 200, response.body
        return json.loads(response.body)

    def answer(self, model, **job):
        return self.json("POST", f"/predictions/{model.name}", job)
