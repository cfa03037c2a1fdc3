"""One row on a running server."""

import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.app.workflows.support import write_war
from tests.pairs.axes import EMBEDDINGS
from tests.pairs.features import (
    CANARY,
    CLIENTS,
    FAILURE,
    LIVE,
    SHADOW,
    continuous_batching,
    low_priority,
    processes,
    sequences,
)
from tests.pairs.models import accepted
from tests.pairs.protocols import Client, workflow
from tests.support.jobs import ASYNC, Job
from tests.support.server import TIMEOUT_S, wait_for

_LETTERS = str.maketrans("0123456789", "abcdefghij")  # The hub models know no digits.


class Note(NamedTuple):
    """A line of the journal that handlers/work.py keeps."""

    stage: str
    build: str
    pid: int
    about: list


class Trial:
    def __init__(self, model):
        self.model, self.server = model, model.server
        self.kind, self.protocol, self.features = model.row
        self.asked = 0
        self.answered_by = set()  # Builds.
        self.reached = set()  # Server processes.
        self.jobs = []
        self.ends_sequences = True
        self.has_failed = False
        self._is_job = itertools.cycle([low_priority in self.features, False])
        self._answering = [version for version in model.versions if version != SHADOW]
        self._priority = {"x-priority": "low"} if low_priority in self.features else {}
        self._builds = [(version, 0) for version in self._answering]
        self._workflow = model.name.partition("__")[0] if self.protocol is workflow else None

    def register(self):
        """Raises NotServed."""
        model, admin = self.model, self.server.admin
        if self._workflow:
            spec = {"models": {"node": {"url": model.url(LIVE), "timeout-ms": TIMEOUT_S * 1000}}}
            write_war(self.server.store / f"{self._workflow}.war", json.dumps(spec | {"dag": {"node": []}}))
            accepted(admin.post("/workflows", params={"url": f"{self._workflow}.war"}))
        for version in model.versions[1:] if self._workflow else model.versions:
            model.register(version)
        split = {"weights": {LIVE: 1, CANARY: 1}} if CANARY in model.versions else {}
        split |= {"shadow": SHADOW} if SHADOW in model.versions else {}
        if split:
            accepted(admin.put(f"/traffic/{model.name}", json=split))

    def unregister(self):
        name = self.model.name
        paths = [f"/traffic/{name}", *(f"/models/{name}/{each}" for each in reversed(self.model.versions))]
        for path in [f"/workflows/{self._workflow}"] if self._workflow else paths:
            self.server.admin.delete(path)

    def ask(self, sequence="first"):
        """Several clients ask at once, and each must get the answer to its own question."""
        questions = [f"q{number}".translate(_LETTERS) for number in range(self.asked, self.asked + CLIENTS)]
        self.asked += CLIENTS
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = list(clients.map(self._ask_one, questions, [f"{sequence}-{n}" for n in range(CLIENTS)]))
        for question, answer in zip(questions, answers, strict=True):
            right = {build: self.model.answer(*build, question) for build in self._builds}
            builds = [build for build in right if self._is_same(answer, right[build])]
            assert builds, f"{question!r} got {answer!r}, and the right answers are {right}"
            if len(builds) == 1:
                self.answered_by.add(builds[0])

    def fail(self):
        """One client asks what the handler raises on."""
        self.has_failed = True
        with pytest.raises(Exception, match=r"AskedToFail|50\d"):
            self._ask_one(FAILURE, "failing")
        if sequences in self.features:  # A request that fails does not end its sequence.
            self._ask_one("qend", "failing")

    def ask_until(self, condition):
        def holds_after_asking():
            self.ask()
            return condition()

        wait_for(holds_after_asking, "evidence that the feature is on")

    def describe(self, version):
        return self.server.describe(f"{self.model.name}/{version}")

    def is_asleep(self):
        found = map(self.describe, self._answering)
        return all(each["status"] == "SLEEPING" and not each["workers"] for each in found)

    def change(self, **options):
        for version in self._answering:
            response = self.server.admin.put(f"/models/{self.model.name}/{version}", params=options)
            assert response.is_success, response.text

    def edit(self, version):
        self._builds.append((version, 1))
        self.model.write(version, 1)

    def noted(self, stage):
        """By the versions that answer clients."""
        lines = self.model.journal.read_text().split("\n")[:-1] if self.model.journal.exists() else []
        notes = (Note(*json.loads(line)) for line in lines)
        return [note for note in notes if note.stage == stage and not note.build.startswith(SHADOW)]

    def metric(self, name, version, **labels):
        labels |= {"model_name": self.model.name, "model_version": version}
        text = self.server.admin.get("/metrics", params={"name[]": name}).text
        samples = itertools.chain(*(family.samples for family in text_string_to_metric_families(text)))
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    @contextlib.contextmanager
    def other_model(self, size):
        """Another model answers once. The server guesses from its files that it needs `size` bytes."""
        (folder := self.server.store / f"beside-{self.model.name}").mkdir()
        (folder / "handler.py").write_text("def predict(text: str): return text")
        with open(folder / "weights.bin", "wb") as sparse:
            sparse.truncate(size)
        accepted(self.server.register(folder.name, model_name=folder.name, lazy=True))
        try:
            response = self.server.predict(folder.name, json={"text": "here"}, headers=self._priority)
            assert response.text == "here"
            yield
        finally:
            self.server.admin.delete(f"/models/{folder.name}")

    def _ask_one(self, question, sequence):
        return self.protocol.ask(self.client(sequence), question)

    def client(self, sequence):
        model = self.model
        client = Client(model.name, model.row.task, model.input, self._post, self.server)
        client.is_the_only_one = not self.kind.hub
        client.is_engine = self.kind.is_engine
        client.gets_steps = continuous_batching in self.features
        client.priority = self._priority
        if sequences in self.features:
            client.sequence, client.ends_sequence = sequence, self.ends_sequences
        return client

    def _post(self, path, **options):
        """On a new connection, which stays open until we have seen which process took it."""
        if is_job := next(self._is_job):
            options["headers"] = {**options["headers"], **ASYNC}
            del options["headers"]["x-priority"]
        with httpx.Client(base_url=self.server.url, timeout=TIMEOUT_S, trust_env=False, verify=False) as http:
            with http.stream("POST", path, **options) as response:
                address = response.extensions["network_stream"].get_extra_info("client_addr")
                response.read()
            if processes in self.features and len(self.reached) < 2:
                for process in self.server.server_processes():
                    if any(address == each.raddr for each in process.net_connections("tcp4")):
                        self.reached.add(process.pid)
        if is_job and not response.is_client_error:
            self.jobs.append(job := Job(self.server.client, response))
            return job.result()
        return response

    def _is_same(self, answer, right):
        if isinstance(right, str | dict) or np.shape(answer) != np.shape(right):
            return answer == right
        if self.model.row.task == EMBEDDINGS:  # Some protocols normalize a vector.
            answer, right = (np.divide(each, np.linalg.norm(each)) for each in (answer, right))
        return np.allclose(answer, right, atol=1e-4)
