"""Where an engine's command comes from, and where it never does. A stand-in takes the place of vLLM."""

import json
import logging
import signal
import sys

import pytest

from app.config.load import load_settings
from app.config.settings import ModelSettings, Settings, SettingsError
from app.config.torchserve.load import load_properties
from app.registry.reload import files_of
from tests.app.cli.commands import RELIGHT, relight
from tests.app.registry.support import resolved
from tests.support import engine
from tests.support.server import ECHO, Server, write_mar
from tests.workers.handling.engine.support import chat, declared
from workers.errors import InvalidModel
from workers.handling.modes import choose_mode
from workers.placement.devices import Hardware, usable_devices
from workers.placement.rules import place
from workers.placement.scan import ScannedCode
from workers.pools.builder import _file_bytes
from workers.runners.process.child import Setup
from workers.runners.process.engine import _environment

VLLM = ["--uds", "{socket}", "--disable-uvicorn-access-log", "--served-model-name", "{name}"]


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    for program in "vllm", "llama-server":
        monkeypatch.setenv("PATH", engine.install_as(program, tmp_path / "bin"))


def spec_of(settings=None, **table):
    with resolved(ModelSettings(**table), settings or Settings()) as model:
        return model.spec


def archive(folder, files=None, config=None, **handler):
    config = {"asyncCommunication": True, "handler": handler, **(config or {})}
    return str(write_mar(folder / "llm.mar", files or {}, "vllm_handler", config=config))


@pytest.mark.parametrize("name", ["m.gguf", "sha256-6a07"])
@pytest.mark.parametrize("key", ["url", "weights"])
def test_a_gguf_file_gets_a_private_socket_and_a_key_out_of_sight(tmp_path, name, key):
    (file := tmp_path / name).write_bytes(b"GGUF" + bytes(1000))
    spec = spec_of(**{key: str(file)})
    assert spec.command.arguments == (
        *(str(tmp_path / "bin/llama-server"), "--model", str(file)),
        *("--alias", "{name}", "--host", "{socket}"),
    )
    assert spec.command.variables == {"LLAMA_API_KEY": "{key}"}
    assert (spec.name, spec.task, _file_bytes(spec)) == (file.stem, "text-generation", 1004)


def test_the_files_that_a_command_names_are_weighed_and_watched(tmp_path):
    for name in "m.gguf", "engine.log":
        (tmp_path / name).write_bytes(bytes(1000))
    table = {"command": ["llama-server", "--model=m.gguf", "--log", "engine.log", "{port}"], "cwd": tmp_path}
    spec = spec_of(**table)
    assert _file_bytes(spec) == 1000
    assert files_of(spec, ModelSettings(**table), None).paths == {tmp_path / "m.gguf"}


def test_vllm_is_given_a_hub_model_by_each_of_its_names():
    hub = {"hub": {"trust_remote_code": True}}
    spec = spec_of(url="hf:org/small@v1", engine="vllm", task="embeddings", config=hub)
    assert list(spec.command.arguments[1:]) == [
        *("serve", "org/small", *VLLM, "org/small"),
        *("--trust-remote-code", "--revision=v1", "--runner", "pooling"),
    ]
    assert spec.command.variables["VLLM_API_KEY"] == "{key}" and spec.startup_timeout_s == 1800


def test_a_missing_program_comes_with_the_way_to_install_it(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    (tmp_path / "python").symlink_to(sys.executable)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(sys, "executable", str(tmp_path / "python"))
        for table, remedy in [
            ({"url": str(tmp_path / "m.gguf")}, "'llama-server' is not on the PATH; run `brew install"),
            ({"url": str(tmp_path / "m.gguf")}, "It is a GGUF model"),
            ({"url": "hf:org/small", "engine": "vllm"}, "'vllm' is not on the PATH; run `pip install vllm`"),
            ({"command": ["vllm serve --port {port}"]}, "no shell reads the command"),
        ]:
            with pytest.raises(InvalidModel, match=remedy):
                spec_of(**table)


def test_the_flag_writes_the_setting(tmp_path):
    done = relight("check", "hf:org/small", "--engine", "vllm", "--toml", cwd=tmp_path)
    assert 'engine = "vllm"' in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"command": ["vllm"]}, "needs either {port} or {socket}"),
        ({"command": ["vllm", "{port}", "{socket}"]}, "needs either {port} or {socket}"),
        ({"command": ["vllm", "{port}"], "task": "translation"}, "an engine's task is one of"),
        ({"command": ["vllm", "{port}"], "envelope": "json"}, "engine's command.*the envelope json"),
        ({"command": ["vllm", "{port}"], "isolation": "thread"}, "thread and an engine's command"),
        ({"url": "hf:org/small", "engine": "llama.cpp"}, "needs a GGUF file"),
        ({"url": "https://example.com/m.mar", "engine": "vllm"}, "needs a saved model's folder"),
        ({"url": "hf:--config=x", "engine": "vllm"}, "for a flag"),
        ({"url": "hf:org/small", "engine": "vllm", "config": {"hub": {"dtype": "half"}}}, "config.hub.dtype"),
        ({"url": "m.mar", "env": {"A": "b"}}, "env is for an engine"),
    ],
)
def test_a_mistake_is_named(table, words):
    with pytest.raises(InvalidModel, match=words):
        choose_mode(spec := spec_of(**table))
        place(spec, ScannedCode(), "cpu", Hardware(1), own_cwd=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('command = "vllm serve"', "expected a valid list"),
        ("command = []", "at least 1 item"),
        ('command = ["vllm"]\nurl = "m.mar"', "has both command and url"),
        ('engine = "vllm"\nurl = "m"\nhandler = "h.py"', "has both engine and handler"),
        ('engine = "tgi"\nurl = "m"', "'llama.cpp' or 'vllm'"),
    ],
)
def test_a_mistake_in_the_file_stops_the_server(tmp_path, text, words):
    (file := tmp_path / "config.toml").write_text(f"[[models]]\n{text}")
    with pytest.raises(SettingsError, match=words):
        load_settings(file, environ={})


@pytest.mark.parametrize(
    ("words", "env", "warning"),
    [
        (["{port}"], {}, "it has no {key}"),
        (["{port}", "{key}"], {}, "`ps` shows them"),
        (["{port}"], {"KEY": "{key}"}, ""),
        (["{socket}"], {}, ""),
    ],
)
def test_a_way_round_the_keys_gets_a_warning(caplog, words, env, warning):
    caplog.set_level(logging.WARNING)
    spec_of(Settings(inference_key="secret"), command=["vllm", *words], env=env)
    assert warning in caplog.text if warning else not caplog.text


def test_an_engine_sees_only_its_workers_gpu_and_share_of_the_cores(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    setup = Setup(
        spec_of(command=["vllm", "{port}"]), "cuda:1", {"CUDA_VISIBLE_DEVICES": "4,5"}, [], frozenset(), False
    )
    shared, alone = _environment(setup, 4), _environment(setup, 8)
    assert (shared["CUDA_VISIBLE_DEVICES"], shared["LLAMA_ARG_THREADS"]) == ("5", "4")
    assert "LLAMA_ARG_THREADS" not in alone and alone["VLLM_NO_USAGE_STATS"] == "1"


def test_a_vllm_archive_is_translated(tmp_path):
    config = {"max_model_len": 250, "enable_lora": True, "enable_prefix_caching": False, "seed": None}
    config |= {"served_model_name": ["org/big", "big"], "tensor_parallel_size": 2, "trust_remote_code": False}
    handler = {"model_path": "model", "vllm_engine_config": config, "adapters": {"one": "adapters/1"}}
    spec = spec_of(url=archive(tmp_path, {"model/config.json": "{}"}, {"batchSize": 1}, **handler))
    assert list(spec.command.arguments[1:]) == [
        *("serve", str(spec.model_dir / "model"), *VLLM, "org/big", "big"),
        *("--max-model-len=250", "--enable-lora", "--no-enable-prefix-caching", "--tensor-parallel-size=2"),
        *("--lora-modules", "one=adapters/1"),
    ]
    assert usable_devices(spec, Hardware(1, gpus=4)) == ["cuda:0,1", "cuda:2,3"]
    assert choose_mode(spec).depth > 1


@pytest.mark.parametrize(
    "config",
    [
        *({key: "x.Y"} for key in ("worker_cls", "worker_cl", "config", "middleware", "uds", "api_key")),
        {"distributed_executor_backend": "x.Y"},
        {"trust_remote_code": True},
        {"model": "--config=x.yaml"},
        {"served_model_name": ["a", "--middleware=x.Y"]},
        {"served_model_name": "{key}"},
        {"dtype": ["half", "--middleware=x.Y"]},
        {"tensor_parallel_size": "two"},
    ],
    ids=str,
)
def test_a_vllm_archive_cannot_name_code_or_reach_the_key(tmp_path, config):
    with pytest.raises(InvalidModel, match=r"may not set|for a flag|cannot be given|whole number"):
        spec_of(url=archive(tmp_path, model_path="org/big", vllm_engine_config=config))


def test_an_archives_own_vllm_handler_is_a_handler(tmp_path):
    assert spec_of(url=archive(tmp_path, {"vllm_handler.py": ECHO})).command is None


def test_a_torchserve_snapshot_gives_no_command(tmp_path):
    entry = {"marName": None, "relight": {"command": ["vllm", "{port}"]}}
    (file := tmp_path / "snapshot.cfg").write_text(
        f"model_snapshot={json.dumps({'models': {'m': {'1.0': entry}}})}"
    )
    settings = load_properties(file, environ={}, cwd=tmp_path)
    assert settings.models == [] and "command is never taken from a snapshot" in str(settings.warnings)


def test_only_the_configuration_gives_a_command_and_restarts_keep_the_models(tmp_path):
    marker = tmp_path / "ran"
    evil = {"command": [sys.executable, "-c", f"open({str(marker)!r}, 'w')", "{port}"], "engine": "vllm"}
    server = Server({"models": [declared("chat")]})
    server.command = [RELIGHT, "serve", "--port", str(server.port)]
    # vLLM is written in Python, so it must not find modules in the archive.
    files = {"sitecustomize.py": f"open({str(marker)!r}, 'w')", "vllm": "", "MAR-INF/bin/vllm": ""}
    archive(server.store, files, evil, model_path="org/big", **evil)
    with server:
        write_mar(server.store / "plain.mar", ECHO, config=evil, **evil)
        for key in "command", "engine", "env", "cwd":
            for refused in (
                server.register("plain.mar", **{key: "vllm"}),
                server.admin.post("/models", json={"url": "plain.mar", key: "vllm"}),
                server.admin.put("/models/chat", params={key: "vllm"}),
            ):
                assert refused.status_code == 400 and f"Unknown parameter '{key}'" in refused.text
        for url in "plain.mar", "llm.mar":
            assert server.register(url, initial_workers=1).status_code == 200
        assert server.predict("plain", content=b"hello").text == "hello"
        seen = server.client.post("/predictions/llm/1.0/v1/chat/completions", json={}).json()
        assert seen["argv"][:2] == ["serve", "org/big"] and "relight-models" not in str(seen["env"])
        assert server.client.get("/predictions/llm/1.0/v1/models").json()["object"] == "list"

        keys = [chat(server, name).json()["env"]["VLLM_API_KEY"] for name in ("chat", "llm")]
        stored = [file.read_text() for file in server.root.rglob("snapshots/*.json")]
        assert len(stored) >= 2 and not any(key in text for key in keys for text in stored)
        (crashed,) = server.server_processes()
        crashed.send_signal(signal.SIGKILL)
        server.wait_log("Resuming with the models")
        assert [chat(server, name).status_code for name in ("chat", "llm")] == [200, 200]

        server.stop()
        newest = max((server.state / "snapshots").iterdir())
        saved = json.loads(newest.read_text())
        saved["models"].append({"name": "planted", "command": evil["command"]})
        saved["configured"] = {"models": [{"name": "planted2", "command": evil["command"]}]}
        newest.write_text(json.dumps(saved))
        server.start()
        assert [chat(server, name).status_code for name in ("chat", "llm", "planted2")] == [200, 200, 404]
        assert "only from the configuration" in server.admin.get("/models").json()["startupErrors"]["planted"]
    assert not marker.exists()
