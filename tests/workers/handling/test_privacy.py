"""Each thread worker has its own modules, and no request is changed by another worker's load."""

import contextlib
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.faulty import Model
from tests.support.server import Server, wait_for, write_mar
from workers.runners.thread import LOCK_WAIT_S


def handler(expression, top=""):
    """A handler that answers with `expression`."""
    return f"{textwrap.dedent(top)}\ndef handle(data, context):\n    return data and [{expression}]\n"


def late(statement, expression):
    return handler("late()", f"def late():\n    {statement}\n    return {expression}")


@pytest.fixture(scope="module")
def shared_directory_server():
    """As on a Mac, or in a container that refuses `unshare`."""
    with Server(env={"_RELIGHT_PLATFORM": "darwin"}) as server:
        yield server


@contextlib.contextmanager
def while_loading(server, gate, files=None, first=""):
    """Hold another model in the middle of its load, in a thread."""
    top = f"import os, time\n{first}\nopen({str(gate)!r}, 'w').close()\n"
    top += f"while os.path.exists({str(gate)!r}): time.sleep(0.01)"
    with ThreadPoolExecutor() as pool:
        other = pool.submit(
            Model, server, {"handler.py": handler("0", top), **(files or {})}, isolation="thread"
        )
        wait_for(lambda: gate.exists() or other.done())
        try:
            yield
        finally:
            gate.unlink(missing_ok=True)
    assert server.admin.delete(f"/models/{other.result().name}").status_code == 200


@pytest.mark.parametrize(
    ("source", "file"),
    [
        (handler("model.NAME", "import model"), "model.py"),
        (handler("NAME", "from utils.names import NAME"), "utils/names.py"),
        (late("import config", "config.NAME"), "config.py"),
        (late("from models import net", "net.NAME"), "models/net.py"),
        (late("import models.net", "models.net.NAME"), "models/net.py"),
        (handler("models.name()", "import models"), "models/net.py"),
    ],
    ids=["module", "namespace", "late", "late from", "late dotted", "late relative"],
)
def test_models_with_modules_of_one_name_each_get_their_own(deploy, source, file):
    package = {"models/__init__.py": "def name():\n    from .net import NAME\n    return NAME"}
    models = {name: deploy({"handler.py": source, file: f"NAME = {name!r}", **package}) for name in "ab"}
    assert [models[name].ask().text for name in "abab"] == list("abab")
    assert [model.placements() for model in models.values()] == [[("thread", "READY")]] * 2


def test_two_workers_of_one_model_share_no_module_state(deploy):
    top = "import threading, state\nstate.owners.append(threading.current_thread().name)"
    model = deploy(
        {"handler.py": handler("state.owners", top), "state.py": "owners = []"}, {"initial_workers": 2}
    )
    seen = set()
    wait_for(lambda: seen.add(tuple(model.answer())) or len(seen) == 2, "both workers to answer")
    assert [len(owners) for owners in seen] == [1, 1]


def test_whole_model_pickles_dataclasses_and_torchscript_load_in_a_thread(deploy):
    net = """
        from __future__ import annotations
        import dataclasses, torch

        @dataclasses.dataclass
        class Options:
            scale: int = SCALE

        class Net(torch.nn.Module):
            def forward(self, x):
                return x * SCALE
    """
    top = """
        import io, model, torch
        torch.save(model.Net(), saved := io.BytesIO())
        pickled = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        scripted = torch.jit.script(model.Net())
        one = torch.ones(1)
    """
    source = handler("[pickled(one).item(), scripted(one).item(), model.Options().scale]", top)
    files = [{"handler.py": source, "model.py": net.replace("SCALE", scale)} for scale in "23"]
    models = [deploy(each, isolation="thread") for each in files]
    assert [model.answer() for model in models] == [[2] * 3, [3] * 3]


def test_grad_mode_set_at_load_holds_for_its_own_worker_only(deploy):
    frozen = deploy(handler("torch.is_grad_enabled()", "import torch\ntorch.set_grad_enabled(False)"))
    other = deploy(handler("torch.is_grad_enabled()", "import torch"))
    assert (frozen.answer(), other.answer()) == (False, True)


def test_each_thread_worker_keeps_its_own_number_of_torch_threads(deploy):
    models = [deploy(handler("torch.get_num_threads()", "import torch"), torchThreads=n) for n in (3, 1, 2)]
    assert [model.answer() for model in models * 2] == [3, 1, 2] * 2


@pytest.mark.parametrize("which", ["server", "shared_directory_server"])
@pytest.mark.parametrize("path", ["'labels.txt'", "'labels' + '.txt'"], ids=["literal", "computed"])
def test_a_relative_path_never_reads_the_file_of_a_model_that_is_loading(request, which, path, gate):
    server = request.getfixturevalue(which)
    files = {"handler.py": handler(f"open({path}).read()"), "labels.txt": "mine"}
    model = Model(server, files, splitFailedBatches=True)
    with while_loading(server, gate, {"labels.txt": "theirs"}):
        assert model.ask().text == "mine"
    assert model.ask().text == "mine"
    if which == "shared_directory_server":
        assert "relative path" in model.wait_placed("process")


def test_a_late_import_never_gets_the_module_of_a_model_that_is_loading(server, deploy, gate):
    files = {"handler.py": late("import config", "config.NAME"), "config.py": "NAME = 'mine'"}
    model = deploy(files, splitFailedBatches=True)
    with while_loading(server, gate, {"config.py": "NAME = 'theirs'"}, "import config"):
        assert model.ask().text == "mine"


def test_a_late_import_waits_for_another_load_if_its_request_may_not_run_again(server, deploy, gate):
    seen = gate.with_name("seen")
    source = late(f"print('ran', file=open({str(seen)!r}, 'a'), flush=True); import config", "config.NAME")
    model = deploy({"handler.py": source, "config.py": "NAME = 'mine'"})
    with (
        ThreadPoolExecutor() as pool,
        while_loading(server, gate, {"config.py": "NAME = 0"}, "import config"),
    ):
        asked = pool.submit(model.ask)
        wait_for(seen.exists)
        assert not wait([asked], 2 * LOCK_WAIT_S).done
    assert (asked.result().text, seen.read_text()) == ("mine", "ran\n")


def test_an_optional_import_never_finds_the_module_of_a_model_that_is_loading(server, deploy, gate):
    top = "def late():\n try:\n  import extras\n except ImportError:\n  return 'none'\n return extras.NAME"
    model = deploy(handler("late()", top), splitFailedBatches=True)
    with while_loading(server, gate, {"extras.py": "NAME = 'theirs'"}, "import extras"):
        assert model.ask().text == "none"


def test_a_loader_that_changes_the_default_dtype_gets_a_thread_only_while_none_serves(
    shared_directory_server,
):
    server = shared_directory_server
    for listed in server.admin.get("/models").json()["models"]:
        server.admin.delete(f"/models/{listed['modelName']}")
    files = {
        "handler.py": handler("0", "import net\nnet.from_pretrained()"),
        "net.py": "from_pretrained = int",
    }
    Model(server, files).wait_placed("thread")
    assert "default dtype" in Model(server, files).wait_placed("process")


def test_a_child_started_during_a_load_inherits_nothing_from_it(shared_directory_server, gate):
    facts = "[os.listdir(), os.environ.get('LEAK'), bool(importlib.util.find_spec('theirs'))]"
    files = {"handler.py": handler(facts, "import importlib.util, os")}
    leak = "import sys, theirs\nsys.path.insert(0, os.getcwd())\nos.environ['LEAK'] = '1'"
    with while_loading(shared_directory_server, gate, {"theirs.py": ""}, leak):
        listed, variable, importable = Model(shared_directory_server, files, isolation="process").answer()
    assert "theirs.py" not in listed and "handler.py" in listed
    assert (variable, importable) == (None, False)


def test_a_hung_import_does_not_block_another_models_module_of_that_name():
    with Server() as server:
        files = {"handler.py": handler("model.NAME", "import model")}
        hung = files | {"model.py": "import time\ntime.sleep(3600)"}
        write_mar(server.store / "hung.mar", hung, config={"startupTimeout": 0.5})
        assert server.register("hung.mar", initial_workers=1).status_code == 500
        for isolation in "auto", "thread":
            model = Model(server, files | {"model.py": "NAME = 'sound'"}, isolation=isolation)
            assert model.ask().text == "sound"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (handler("1", "__import__('signal').signal(15, print)"), "signals"),
        (late("import asyncio; asyncio.get_event_loop()", "1"), "event loop"),
        (late("__builtins__['__import__']('pkgutil').resolve_name('model')", "1"), "its own module 'model'"),
        (late("import model, pickle; pickle.dumps(model.Net())", "1"), "pickles"),
    ],
    ids=["signal", "event loop", "import by name", "pickle"],
)
def test_what_fails_only_in_a_thread_is_served_by_a_child_unnoticed(server, deploy, source, reason):
    shows_late = "pkgutil" in source  # The others are known before any request.
    model = deploy({"handler.py": source, "model.py": "class Net: pass"}, splitFailedBatches=shows_late)
    assert model.answer() == 1
    assert reason in model.wait_placed("process")
    assert model.describe()["failures"] == []


def test_a_load_leaves_the_servers_path_and_modules_as_they_were(server, deploy):
    top = "import os, sys, helper\nsys.path.insert(0, os.path.dirname(__file__))"
    deploy({"handler.py": handler("0", top), "helper.py": ""}).wait_placed("thread")
    path, modules = deploy(
        handler("[sys.path, list(sys.modules)]", "import sys"), isolation="thread"
    ).answer()
    assert not any(entry.startswith(os.fspath(server.root / "tmp")) for entry in path)
    assert not {"handler", "helper"} & set(modules)


@pytest.mark.parametrize("method", ["handle(self, rows, context)", "predict(self, batch)"])
def test_a_handler_in_a_thread_is_finalized_while_its_module_is_whole(server, deploy, tmp_path, method):
    source = f"""
        NOTE = {str(tmp_path / "finalized")!r}

        class Model:
            def {method}: ...

            def __del__(self):
                open(NOTE, "w").close()
    """
    model = deploy(source, isolation="thread")
    assert server.admin.delete(f"/models/{model.name}").status_code == 200
    wait_for((tmp_path / "finalized").exists, "its __del__")
