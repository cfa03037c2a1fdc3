"""A row's model: its files, how it gets onto a server, and its right answers."""

import functools
import json
import shutil
import zlib
from importlib import import_module
from pathlib import Path

from relight import testing
from tests.pairs import protocols
from tests.pairs.axes import EMBEDDINGS, GENERATION, RERANKING
from tests.pairs.features import (
    LIVE,
    SAMPLE,
    adapter,
    agents,
    calls,
    continuous_batching,
    engine,
    lazy,
    recycling,
    sequences,
    splits,
)
from tests.pairs.handlers.answers import answer
from tests.support.server import write_mar
from tests.workers.hub import tiny
from tests.workers.hub.generation import scripted

HANDLERS = Path(__file__).with_name("handlers")
# For each task: a hub model's architecture, its settings, and a protocol by which to ask it.
TINY = {
    EMBEDDINGS: ("BertModel", {}, protocols.openai_embeddings),
    RERANKING: ("BertForSequenceClassification", {"num_labels": 1}, protocols.cohere),
    GENERATION: ("LlamaForCausalLM", {"eos_token_id": 3, "pad_token_id": 0}, protocols.openai_completions),
}


class NotServed(Exception):
    """The server refused a model, or its load failed. The message is the server's."""


def accepted(response):
    if response.status_code != 200:
        raise NotServed(response.json()["message"])


class Model:
    """A build is the files of one version after some number of edits, as in `("1.0", 0)`."""

    def __init__(self, row, server):
        self.row, self.server = row, server
        self.name = f"m{zlib.crc32(row.name.encode()):x}" + "__node" * (row.protocol is protocols.workflow)
        self.versions = [LIVE, *(feature.version for feature in row.features if feature.version)]
        self.config = {key: value for part in row.parts for key, value in part.config.items()}
        self.journal = server.root / f"{self.name}.journal"

    def declarations(self):
        """What the server's configuration must say of it."""
        return []


class OwnModel(Model):
    """An archive of one of the handlers, which the API registers."""

    input = "query"
    handler = "handler.py"

    def url(self, version):
        return f"{self.name}-{version}.mar"

    def write(self, version, edits):
        row = self.row
        given = {
            "BUILD": f"{version}.{edits}",
            "TASK": row.task,
            "CALLEE": "reverse" if calls in row.features else "",
            "JOURNAL": str(self.journal),
        }
        files = {f"{name}.py": (HANDLERS / f"{name}.py").read_text() for name in ("answers", "work", "steps")}
        files["handler.py"] = (HANDLERS / f"{row.kind.name}.py").read_text()
        files["given.py"] = "".join(f"{name} = {value!r}\n" for name, value in given.items())
        files["sample.json"] = json.dumps({self.input: SAMPLE})
        config = {"batchSize": 4, "maxBatchDelay": 5, **self.config}
        if row.task and not row.kind.names_its_task:
            config["task"] = row.task
        new = self.server.root / "new.mar"
        write_mar(new, files, self.handler, name=self.name, version=version, config=config)
        new.replace(self.server.store / self.url(version))

    def register(self, version):
        accepted(self.server.register(self.url(version), initial_workers=1))

    def answer(self, version, edits, question):
        prepared = question[::-1] if calls in self.row.features else question
        return answer(self.row.task, f"{version}.{edits}", prepared)


class VllmArchive(OwnModel):
    """The server writes its command. The stand-in for vLLM imports the rest from the archive."""

    input = "prompt"
    handler = "vllm_handler"

    def __init__(self, row, server):
        super().__init__(row, server)
        self.config["handler"] = {"model_path": "weights"}


class HubModel(Model):
    """A tiny model with random weights. Only the configuration can give such a folder a version."""

    input = "inputs"

    def __init__(self, row, server, originals):
        super().__init__(row, server)
        self._originals, self._is_adapter = originals, adapter in row.features
        self.adapter_name = f"{self.name}-lora"
        if agents in row.features:
            self.config["hub"] = {"adapters": {self.adapter_name: str(originals.adapter(row.task, LIVE, 0))}}
        if self._is_adapter and engine in row.features:
            self.config["shareWeights"] = False  # OpenVINO needs a copy.

    def url(self, version):
        return f"{self.name}-{version}"

    def declarations(self):
        """With no workers until its row begins."""
        if self.row.protocol is protocols.workflow:
            return []
        common = {"name": self.name, "task": self.row.task, "config": self.config}
        common |= {} if lazy in self.row.features else {"min_workers": 0}
        if set(self.row.features) <= {
            lazy,
            engine,
            adapter,
            agents,
            splits,
            continuous_batching,
            recycling,
            sequences,
        }:
            common["isolation"] = "thread"  # Each process would take seconds to import transformers.
        return [common | {"url": self.url(version), "version": version} for version in self.versions]

    def write(self, version, edits):
        make = self._originals.adapter if self._is_adapter else self._originals.folder
        original, folder = make(self.row.task, version, edits), self.server.store / self.url(version)
        if edits:  # A worker may have mapped the old file, so it is replaced and not overwritten.
            (weights,) = original.glob("*.safetensors")
            Path(shutil.copy(weights, self.server.root)).replace(folder / weights.name)
        else:
            shutil.copytree(original, folder)

    def register(self, version):
        path = f"/models/{self.name}/{version}"
        if cause := self.server.admin.get("/models").json().get("startupErrors", {}).get(self.name):
            raise NotServed(cause)
        if lazy not in self.row.features:
            accepted(self.server.admin.put(path, params={"min_worker": 1, "synchronous": True}))

    def answer(self, version, edits, question):
        return self._originals.answer(self.row.task, version, edits, question, self._is_adapter)


class Originals:
    """Each build of each hub model, and what it answers with no feature on."""

    def __init__(self, root, stack):
        self._root, self._stack = root, stack
        self.engines = root / "engines"  # One cache for all servers, so that each build is converted once.
        self.engines.mkdir(0o700)
        self.folder, self._client = functools.cache(self.folder), functools.cache(self._client)
        self.adapter = functools.cache(self.adapter)

    def folder(self, task, version, edits):
        architecture, settings, _ = TINY[task]
        folder = self._root / f"{task}-{version}-{edits}"
        # The seed is always the same, so this is what makes one build's weights differ from another's.
        size = {"intermediate_size": 16 + 2 * int(float(version)), "initializer_range": 0.5 + edits / 4}
        if task != GENERATION:  # Unused words, since a smaller model is not converted for an engine.
            size["vocab_size"] = 10_000
        else:
            size["vocab_size"] = 258
        tiny.save(folder, architecture, **settings, **size)
        if task == GENERATION:
            tiny.change_json(folder / "generation_config.json", max_new_tokens=8)
            scripted.tokenizer(template=None).save_pretrained(folder)  # A grammar needs bytes as tokens.
        return folder

    def adapter(self, task, version, edits):
        """All have one base. Beside each is the model that merging it gives."""
        base, folder = self.folder(task, LIVE, 0), self._root / f"adapter-{task}-{version}-{edits}"
        model = getattr(import_module("transformers"), TINY[task][0]).from_pretrained(base)
        layers = ["v_proj"] if task == GENERATION else "all-linear"  # That layer has one size in every build.
        tuned = tiny.save_adapter(folder, model, seed=zlib.crc32(folder.name.encode()), target_modules=layers)
        tuned.merge_and_unload().save_pretrained(shutil.copytree(base, f"{folder}-merged"))
        return folder

    def answer(self, task, version, edits, question, is_adapter):
        *_, protocol = TINY[task]
        folder = (
            f"{self.adapter(task, version, edits)}-merged"
            if is_adapter
            else self.folder(task, version, edits)
        )
        return protocol.ask(self._client(task, folder), question)

    def _client(self, task, folder):
        served = self._stack.enter_context(testing.Client(folder, task=task))
        return protocols.Client(served.name, task, HubModel.input, served.post)
