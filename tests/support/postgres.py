"""A real PostgreSQL of the tests' own, on loopback."""

import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.server import free_port

PASSWORD = "password-for-tests"


class Postgres:
    def __init__(self):
        folders = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]])
        if not (initdb := shutil.which("initdb", path=folders)):
            pytest.skip("needs PostgreSQL")
        pytest.importorskip("psycopg")
        self._programs, self._port, self._names = (
            Path(initdb).resolve().parent,
            free_port(),
            itertools.count(),
        )
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._root = Path(tempfile.mkdtemp(prefix="pg"))
        if self._user:
            shutil.chown(self._root, self._user)

    def __enter__(self):
        self._run("initdb", "--no-sync", "--auth=trust", "--username=relight", "--encoding=UTF8", "data")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._root)

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._root}"
        self._run("pg_ctl", "start", "--wait", "--pgdata=data", "--log=log", f"--options={options}")

    def stop(self):
        """As a crash would."""
        self._run("pg_ctl", "stop", "--wait", "--pgdata=data", "--mode=immediate")

    def new_database(self, *, by_socket=False):
        """Its URL. A Unix socket can be reached from another network namespace."""
        name = f"jobs{next(self._names)}"
        self._run("createdb", "--host=127.0.0.1", f"--port={self._port}", "--username=relight", name)
        if by_socket:
            self._root.chmod(0o755)
            return f"postgresql://relight@/{name}?host={self._root}&port={self._port}"
        return f"postgresql://relight:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments]
        subprocess.run(command, cwd=self._root, user=self._user, check=True, stdout=subprocess.DEVNULL)
