"""Every kind of handler with every setting that changes how it is called."""

from pathlib import Path

import pytest

from workers.description import Description
from workers.errors import InvalidModel
from workers.handling.handler import Handler
from workers.handling.modes import choose_mode
from workers.spec import ModelSpec

TORCHSERVES = Description(entry="")
BATCH = Description(entry="", reader="typed")
SINGLE = Description(entry="", reader="typed", batches=False)
ASYNC = Description(entry="", reader="typed", is_async=True)

STEPS, OVERLAP, SEQUENCES = (
    {"continuous_batching": True},
    {"async_handler": True},
    {"sequence_batching": True},
)
RANKS, HELPERS = {"parallel_type": "tp", "parallel_level": 2}, {"preprocess_workers": 2}


def spec(**settings):
    return ModelSpec(**{"name": "m", "model_dir": Path("/"), "handler": "", "batch_size": 8, **settings})


@pytest.mark.parametrize(
    ("model", "settings", "executor", "call_size", "depth"),
    [
        (TORCHSERVES, {}, "inline", 8, 0),
        (TORCHSERVES, STEPS | RANKS | SEQUENCES, "stepped", 8, 0),
        (TORCHSERVES, OVERLAP | SEQUENCES, "overlapping", 1, 256),
        (TORCHSERVES, OVERLAP | {"async_batching": True}, "overlapping", 1, 8),
        (BATCH, RANKS, "inline", 8, 0),
        (SINGLE, SEQUENCES, "inline", 1, 0),
        (ASYNC, {"envelope": "json"}, "overlapping", 8, 32),
        (ASYNC, OVERLAP, "overlapping", 8, 32),
    ],
)
def test_the_mode_follows_from_the_settings_and_the_handler(model, settings, executor, call_size, depth):
    mode = choose_mode(spec(**settings), model)
    assert (mode.executor, mode.call_size, mode.depth) == (executor, call_size, depth)


@pytest.mark.parametrize(
    ("model", "settings", "names"),
    [
        (None, OVERLAP | RANKS, ["asyncCommunication", "parallelType"]),
        (None, OVERLAP | STEPS, ["asyncCommunication", "continuousBatching"]),
        (None, OVERLAP | HELPERS, ["asyncCommunication", "preprocessWorkers"]),
        (None, OVERLAP | {"envelope": "json"}, ["asyncCommunication", "envelope"]),
        (None, STEPS | {"envelope": "json"}, ["continuousBatching", "envelope"]),
        (None, STEPS | HELPERS, ["continuousBatching", "preprocessWorkers"]),
        (None, SEQUENCES | HELPERS, ["sequenceBatching", "preprocessWorkers"]),
        (None, RANKS | HELPERS, ["parallelType", "preprocessWorkers"]),
        (None, {"async_batching": True}, ["asyncBatching", "asyncCommunication"]),
        (ASYNC, RANKS, ["async handler", "parallelType"]),
        (ASYNC, STEPS, ["async handler", "continuousBatching"]),
        (ASYNC, HELPERS, ["async handler", "preprocessWorkers"]),
        (BATCH, STEPS, ["native handler", "continuousBatching"]),
    ],
)
def test_what_cannot_go_together_is_refused_by_both_names(model, settings, names):
    with pytest.raises(InvalidModel) as refusal:
        choose_mode(spec(**settings), model)
    assert [name for name in names if name not in refusal.value.message] == []


def test_what_only_the_load_shows_fails_the_load(tmp_path, monkeypatch):
    (tmp_path / "async_in_steps.py").write_text("async def predict(text: str) -> str:\n    return text\n")
    monkeypatch.syspath_prepend(tmp_path)
    failure = (
        Handler(spec(model_dir=tmp_path, handler="async_in_steps.py", **STEPS), "cpu", None)
        .load(1)
        .fault.failure
    )
    assert failure.kind == "load" and "continuousBatching, which cannot go with an async" in failure.message
