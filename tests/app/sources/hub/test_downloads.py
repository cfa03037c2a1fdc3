"""Downloads through the real huggingface_hub, from a local hub that misbehaves."""

import multiprocessing
import random
import signal
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.app.cli.commands import relight, write
from tests.app.sources.hub import local_hub
from tests.support.server import TIMEOUT_S, Server

pytestmark = pytest.mark.slow

CONFIG = {"architectures": ["BertModel"], "vocab_size": 9}
WHOLE = {"config.json": CONFIG, "vocab.txt": b"a", "model.safetensors": b"weights"}
SHARDS = ["model.safetensors-00001-of-00002.safetensors", "model.safetensors-00002-of-00002.safetensors"]
SHARDED = {
    "config.json": CONFIG,
    "vocab.txt": b"a",
    "model.safetensors.index.json": {"weight_map": {"a": SHARDS[0], "b": SHARDS[1], "c": SHARDS[1]}},
    SHARDS[0]: b"one",
    SHARDS[1]: b"two",
}
ADAPTER = {"adapter_config.json": {"peft_type": "LORA"}, "adapter_model.safetensors": b"adapter"}
ADAPTED = WHOLE | ADAPTER
T5 = WHOLE | {
    "config.json": CONFIG | {"architectures": ["T5ForConditionalGeneration"]},
    "README.md": b"---\ntags:\n- summarization\n- translation\n---\n",  # As t5-small's, with no pipeline_tag.
}
MODULES = {"": "Transformer", "pool": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
SENTENCES = WHOLE | {
    "modules.json": [
        {"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in MODULES.items()
    ],
    "sentence_bert_config.json": {"max_seq_length": 8},
    "pool/config.json": {"pooling_mode": "cls"},
    "2_Dense/config.json": {"in_features": 1},
    "2_Dense/pytorch_model.bin": b"dense",
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with local_hub.Hub(tmp_path_factory.mktemp("hf")) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture(scope="module")
def client(hub):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, local_hub.point_at, (hub.env,)) as process:
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result(TIMEOUT_S)


@pytest.fixture
def download(client):
    return lambda name, **settings: client(local_hub.download, name, **settings)


@pytest.fixture
def name():
    return f"org/m{uuid.uuid4().hex}"


@pytest.mark.parametrize("needed", [WHOLE, SHARDED, SENTENCES, ADAPTED])
def test_only_what_serving_needs_is_fetched(hub, download, name, needed):
    spare = ["pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "onnx/config.json", "own.py"]
    commit = hub.publish(name, needed | dict.fromkeys(spare, b"spare"))
    got = download(name)
    assert (got.commit, got.task, got.warnings) == (commit, "embeddings", [])
    assert got.files == {path: hub.commits[commit][path] for path in needed}


def test_an_adapter_alone_is_fetched_and_is_then_whole_without_the_hub(hub, download, name):
    needed = ADAPTER | {"tokenizer.json": {}}
    commit = hub.publish(
        name, needed | {"training_args.bin": b"spare", "checkpoint-5/adapter_config.json": {}}
    )
    assert download(name).files.keys() == needed.keys()
    hub.errors[name] = 500, ""
    assert download(name).commit == commit


def test_half_of_a_model_with_an_adapter_is_not_taken_for_an_adapter_alone(hub, download, name):
    hub.publish(name, ADAPTED)
    hub.errors[name, "model.safetensors"] = 403, ""
    assert "Cannot download" in download(name).error


def test_an_adapter_that_we_cannot_run_is_named_before_its_weights(hub, download, name):
    hub.publish(name, ADAPTER | {"adapter_config.json": {"peft_type": "PREFIX_TUNING"}})
    hub.fetched.clear()
    assert "prefix tuning" in download(name).error
    assert hub.fetched == ["adapter_config.json"]


def test_xet_delivers_the_weights_and_each_byte_counts_once(hub, client, download, name):
    weights = random.Random(0).randbytes(3_000_000)
    hub.xet_hashes[weights] = client(local_hub.store_with_xet, hub.xet_store, weights)
    commit = hub.publish(name, WHOLE | {"model.safetensors": weights})
    hub.fetched.clear()
    size = sum(map(len, hub.commits[commit].values()))
    got = download(name, max_archive_size=size)
    assert got.files["model.safetensors"] == weights
    assert "model.safetensors" not in hub.fetched
    assert got.counted == [(size, size)]


def test_a_model_over_the_size_limit_is_refused_before_its_weights(hub, download, name):
    hub.publish(name, WHOLE | {"model.safetensors": bytes(2000)})
    hub.fetched.clear()
    assert "larger than 1000 bytes (max_archive_size)" in download(name, max_archive_size=1000).error
    assert "model.safetensors" not in hub.fetched


def test_a_model_for_another_task_is_refused_before_its_weights(hub, download, name):
    hub.publish(name, WHOLE | {"config.json": {"architectures": ["BertForMaskedLM"]}})
    hub.fetched.clear()
    assert "is a model for fill-mask" in download(name).error
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("names", "tag", "told"),
    [
        (["config.json", "onnx/model.onnx"], "feature-extraction", "an ONNX model"),
        (["config.json", "onnx/model.onnx"], "text-to-speech", "for text-to-speech, holds an ONNX model"),
        (["config.json", "model.bin", "vocabulary.txt"], "automatic-speech-recognition", "CTranslate2"),
        (["model_index.json", "text_encoder/model.safetensors", "handler.py"], "text-to-image", "diffusers"),
        (["lora/adapter_config.json", "lora/adapter_model.safetensors"], "text-generation", "peft adapter"),
        (["config.json", "Q4/m-00001-of-00002.gguf"], "text-generation", "GGUF"),
        (["en/en_GB/cori/high/cori.onnx", "en/en_GB/cori/high/cori.onnx.json"], None, "piper voice"),
        (["notes.txt"], None, "has no config.json"),
    ],
)
def test_a_repository_of_another_format_is_named_before_its_weights(hub, download, name, names, tag, told):
    hub.publish(name, dict.fromkeys(names, CONFIG))
    hub.tags[name] = tag
    hub.fetched.clear()
    assert told in download(name).error
    assert set(hub.fetched) <= {"config.json"}


def test_a_sparse_encoder_is_named_before_its_weights(hub, download, name):
    hub.publish(name, SENTENCES | {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}})
    hub.tags[name] = "feature-extraction"
    hub.fetched.clear()
    assert "sparse embeddings" in download(name).error
    assert "model.safetensors" not in hub.fetched


def test_a_shard_that_the_repository_lacks_is_named(hub, download, name):
    hub.publish(name, {path: data for path, data in SHARDED.items() if path != SHARDS[1]})
    assert f"lacks {SHARDS[1]}" in download(name).error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ((500, ""), "Cannot download"),
        ((401, "GatedRepo"), "is gated: accept its terms, then set HF_TOKEN"),
        ((401, "RepoNotFound"), "is not on the hub; if it is private, set HF_TOKEN"),
        ((404, "RevisionNotFound"), "is not on the hub"),
    ],
)
def test_when_the_hub_refuses_a_cached_copy_is_used_and_otherwise_the_cause_is_named(
    hub, download, name, error, cause
):
    commit = hub.publish(name, SHARDED)
    hub.errors[name] = error
    assert cause in download(name).error
    del hub.errors[name]
    download(name)
    hub.errors[name] = error
    got = download(name)
    assert got.commit == commit
    assert "Using the cached copy" in got.warnings[0] and cause in got.warnings[0]


@pytest.mark.parametrize(
    ("files", "tag", "task"),
    [
        (T5, "translation", "translation"),
        (T5, "summarization", "summarization"),
        (T5, None, "text-generation"),
        (
            WHOLE | {"config.json": CONFIG | {"architectures": ["BertForMaskedLM"]}},
            "feature-extraction",
            "embeddings",
        ),
    ],
)
def test_the_task_is_the_same_while_the_hub_is_away(hub, download, name, files, tag, task):
    hub.publish(name, files)
    hub.tags[name] = tag
    assert download(name).task == task
    hub.errors[name] = 500, ""
    got = download(name)
    assert got.task == task and "Using the cached copy" in got.warnings[0]


def test_the_cards_tags_name_the_task_of_a_t5_that_another_program_downloaded(hub, client, download, name):
    hub.publish(name, T5)
    client(local_hub.download_as_another_program, name, list(T5), listing=False)
    hub.errors[name] = 500, ""
    assert download(name).task == "translation"


def test_a_hub_that_stalls_gives_way_to_the_cached_copy(hub, download, name):
    commit = hub.publish(name, WHOLE)
    download(name)
    hub.stalling.add(name)
    got = download(name, download_timeout=0.2)
    assert got.commit == commit and "download_timeout" in got.warnings[0]


def test_a_failed_download_of_a_newer_commit_leaves_the_older_copy_in_use(hub, download, name):
    older = hub.publish(name, SHARDED)
    download(name)
    newer = hub.publish(name, SHARDED | {SHARDS[1]: b"newer"})
    hub.errors[name, SHARDS[1]] = 403, ""
    assert download(name).commit == older
    hub.errors[name] = 500, ""
    assert download(name).commit == older
    assert download(f"{name}@{newer}").commit is None
    del hub.errors[name], hub.errors[name, SHARDS[1]]
    assert download(name).commit == newer
    hub.errors[name] = 500, ""
    assert download(name).commit == newer
    assert download(f"{name}@{older}").commit == older
    assert download(f"{name}@other").commit is None


def test_a_branch_that_another_program_moved_does_not_hide_the_older_copy(hub, client, download, name):
    older = hub.publish(name, WHOLE)
    download(name)
    hub.publish(name, WHOLE | {"model.safetensors": b"newer"})
    client(local_hub.download_as_another_program, name, ["config.json"], listing=False)
    hub.errors[name] = 500, ""
    assert download(name).commit == older


@pytest.mark.parametrize(
    ("files", "lacking", "listing"),
    [
        (SENTENCES, None, False),
        (SENTENCES, None, True),
        (WHOLE, "model.safetensors", False),
        (WHOLE, "vocab.txt", False),
        (SHARDED, SHARDS[0], False),
        (SHARDED, "model.safetensors.index.json", False),
        (SENTENCES, "model.safetensors", False),
        (SENTENCES, "2_Dense/pytorch_model.bin", False),
        (SENTENCES, "pool/config.json", False),
        (SENTENCES, "modules.json", True),
        (SENTENCES, "sentence_bert_config.json", True),
    ],
)
def test_another_programs_download_is_used_only_if_it_is_whole(
    hub, client, download, name, files, lacking, listing
):
    commit = hub.publish(name, files)
    client(local_hub.download_as_another_program, name, [path for path in files if path != lacking], listing)
    hub.errors[name] = 500, ""
    assert download(name).commit == (None if lacking else commit)


def test_check_names_each_way_that_a_download_fails(hub, tmp_path):
    hub.errors["org/breaks"] = 500, ""
    write(tmp_path, {"config.toml": "download_timeout = 5"})
    done = relight("check", "hf:org/absent", "hf:org/breaks", "hf:org/stalls", cwd=tmp_path, env=hub.env)
    assert done.returncode == 1
    assert "hf:org/absent is not on the hub; if it is private, set HF_TOKEN" in done.stdout
    assert "Cannot download hf:org/breaks" in done.stdout
    assert "hf:org/stalls took more than 5 s (download_timeout)" in done.stdout


def test_a_stalled_download_does_not_hold_up_a_shutdown(hub):
    class Starting(Server):
        def _has_started(self):
            return hub.asked.wait(TIMEOUT_S)

    hub.asked.clear()
    with Starting({"models": [{"url": "hf:org/stalls"}]}, env=hub.env) as server:
        assert server.client.get("/livez").status_code == 200
        server.stop(signal.SIGINT)
        assert "Application shutdown complete" in server.log
        assert "Cannot serve" not in server.log
