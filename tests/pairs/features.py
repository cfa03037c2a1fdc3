"""The features, each with the evidence that it is on. A row's are proved in this order.

To add one, declare it here. Rows are then generated for it with each kind, protocol and other feature.
Whatever it cannot go with must be refused by name, and listed in refusals.py.
"""

import json

import psutil
import pytest

from app.failures.crashes import open_store
from tests.pairs.axes import Feature
from tests.pairs.protocols import OVER_GRPC
from tests.support.server import wait_for

FEATURES = []
LIVE, CANARY, SHADOW = "1.0", "2.0", "3.0"
CLIENTS = 6  # How many ask at once.
SAMPLE = "qsample"
FAILURE = "qfailure"  # The handlers raise on it.
NEVER_S = 3600
BUDGET = 4 * 10**9


def feature(**options):
    def declare(prove):
        FEATURES.append(Feature(prove.__name__, prove, **options))
        return FEATURES[-1]

    return declare


@feature(config={"lazy": True})
def lazy(trial):
    """Nothing loads until a request comes."""
    assert trial.is_asleep() and not trial.noted("import")
    trial.ask()


@feature(config={"warmup": ["sample.json"]})
def warm_up(trial):
    """The sample is the first thing that it runs."""
    trial.ask()
    assert trial.noted("run")[0].about[0] in (SAMPLE, SAMPLE[::-1])


@feature(version=CANARY)
def splits(trial):
    """Both versions answer. With a limit on errors, failures roll the canary back."""
    trial.ask_until(lambda: {version for version, _ in trial.answered_by} == {LIVE, CANARY})
    if trial.kind.hub:  # Nothing makes it fail.
        return
    path, admin = f"/traffic/{trial.model.name}", trial.server.admin
    split = admin.get(path).json()
    assert admin.put(path, json=split | {"max_error_rate": 0.5, "min_requests": 1}).is_success

    def is_rolled_back():
        trial.fail()
        return any(each["version"] == CANARY for each in admin.get(path).json().get("rolled_back", ()))

    wait_for(is_rolled_back, "the rollback")
    assert admin.put(path, json=split).is_success


@feature(version=SHADOW)
def shadows(trial):
    """The shadow's answers are found to differ. No client gets them, since `ask` would not accept them."""
    trial.ask_until(lambda: trial.metric("relight_shadow_requests_total", SHADOW, status="200"))
    trial.ask_until(lambda: trial.metric("relight_shadow_comparisons_total", SHADOW, result="different"))
    assert not trial.metric("relight_shadow_comparisons_total", SHADOW, result="unreadable")


@feature(config={"keepFailedRequests": True})
def kept_requests(trial):
    """The store has the request that failed. Nothing makes a hub model fail, so it only has to answer."""
    trial.ask()
    if trial.kind.hub:
        return
    trial.fail()

    def is_kept():
        store = open_store(trial.server.state)
        failures = store.search("", model=trial.model.name).failures
        return any(
            FAILURE.encode() in kept.to_bytes() for each in failures for kept in store.all_kept(each.id)
        )

    wait_for(is_kept, "the request to be kept")


@feature(config={"parallelType": "tp", "torchrun": {"nproc-per-node": 2}}, slow=True)
def ranks(trial):
    """Two processes run each request."""
    trial.ask_until(lambda: trial.describe(LIVE)["workers"])
    if trial.kind.hub:  # It keeps no journal.
        described = trial.describe(LIVE)
        assert described["parallelLevel"] == 2 and "ranks" in described["workers"][0]["placementReason"]
    else:
        wait_for(lambda: len({(note.pid, *note.about) for note in trial.noted("run")}) >= 2 * trial.asked)


@feature(config={"continuousBatching": True})
def continuous_batching(trial):
    """A step serves several requests, and a request takes several steps."""
    trial.ask_until(lambda: any(len(note.about) > 1 for note in trial.noted("step")))
    requests = [each for note in trial.noted("step") for each in note.about]
    assert len(requests) > len(set(requests))


@feature(config={"preprocessWorkers": 2})
def helpers(trial):
    """Requests are prepared by a process that runs none."""

    def has_helped():
        if trial.kind.hub:  # It keeps no journal.
            return any(psutil.Process(worker["pid"]).children() for worker in trial.describe(LIVE)["workers"])
        return {note.pid for note in trial.noted("prepare")} - {note.pid for note in trial.noted("run")}

    trial.ask_until(has_helped)
    trial.ask_until(lambda: trial.describe(LIVE)["handler"].get("preprocessWorkers") == 2)


@feature()
def calls(trial):
    """The handler has another model reverse each question, and `ask` accepts only answers to that."""
    trial.ask()
    assert all(note.about[0].endswith("q") for note in trial.noted("run"))


@feature(server={"processes": 2})
def processes(trial):
    """Clients of each process are answered, though only one has the worker. The first answers all gRPC."""
    assert len(trial.server.server_processes()) == 2
    trial.ask_until(lambda: trial.protocol in OVER_GRPC or len(trial.reached) == 2)


@feature(config={"recycleAfterRequests": 3 * CLIENTS})
def recycling(trial):
    """Its worker is replaced while clients go on asking."""
    seen = set()

    def has_had_two_workers():
        seen.update(worker["startTime"] for worker in trial.describe(LIVE)["workers"])
        return len(seen) > 1

    trial.ask_until(has_had_two_workers)


@feature(config={"autoscale": True, "maxWorkers": 2, "scaleDownAfter": NEVER_S})
def autoscaling(trial):
    """Left alone, it goes down to no workers, and requests bring one back."""
    trial.ask()
    trial.change(min_worker=0, max_worker=2, scale_down_after=0.05)
    wait_for(trial.is_asleep, "its last worker to go")
    trial.ask()
    trial.change(min_worker=1, max_worker=2, scale_down_after=NEVER_S)


@feature(config={"idleTimeout": NEVER_S})
def sleeping(trial):
    """Left alone, it sleeps, and requests wake it. Until then it is kept awake for the other features."""
    trial.ask()
    trial.change(idle_timeout=0.05)
    wait_for(trial.is_asleep, "it to sleep")
    trial.ask()
    trial.change(idle_timeout=NEVER_S)


@feature(server={"model_memory": BUDGET, "idle_timeout": NEVER_S})
def budgets(trial):
    """It gives way to a model that needs the whole budget, and requests wake it again."""
    trial.ask()
    with trial.other_model(size=BUDGET):
        assert trial.is_asleep()
        trial.ask()


@feature(server={"engine_cache_size": "1GB"}, slow=True)
def engine(trial):
    """OpenVINO takes over, and `ask` accepts only the answers that torch gives."""
    trial.ask_until(lambda: "OpenVINO" in trial.describe(LIVE)["handler"]["optimizations"]["inUse"])
    trial.ask()


@feature(server={"reload": True})
def reload(trial):
    """After an edit, the answers come from the new files."""
    trial.ask()
    trial.edit(LIVE)
    trial.ask_until(lambda: (LIVE, 1) in trial.answered_by)


@feature(slow=True)
def adapter(trial):
    """The model is a peft adapter alone, and `ask` accepts only the answers of the merged model."""
    trial.ask()
    assert (trial.server.store / trial.model.url(LIVE) / "adapter_config.json").exists()


@feature(slow=True)
def agents(trial):
    """Replies keep to a schema, on the base and on an adapter that it lists, which has odds of its own."""
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], {"a": 2}]}}}
    asked = {"prompt": [5, 6], "echo": True, "logprobs": 0, "response_format": schema}
    asked["n"] = 1 if sequences in trial.features else 2
    odds = []
    for name in trial.model.name, trial.model.adapter_name:
        choices = trial.client("agent").post("/v1/completions", asked | {"model": name}).json()["choices"]
        assert [json.loads(each["text"][2:]) in ([1], {"a": 2}) for each in choices] == [True] * asked["n"]
        odds.append(choices[0]["logprobs"]["token_logprobs"][1])
    assert odds[0] != pytest.approx(odds[1])


@feature(config={"sequenceBatching": True, "maxNumSequence": CLIENTS, "maxSequenceJobQueueSize": 2})
def sequences(trial):
    """Each client stays in a sequence of its own, and further ones find no place. Before this, each ended."""
    trial.ends_sequences = False
    trial.ask()
    trial.ask()
    with pytest.raises(Exception, match="maxNumSequence"):
        trial.ask(sequence="second")
        trial.ask(sequence="third")  # Each version of a split has places.


@feature()
def low_priority(trial):
    """The model is asked in that class. Over HTTP, every other request is a job and has no X-Priority."""
    trial.ask()
    assert bool(trial.jobs) != (trial.protocol in OVER_GRPC)
    name = "relight_low_priority_requests_total"
    wait_for(
        lambda: trial.metric(name, LIVE) + trial.metric(name, CANARY) >= trial.asked, "each to be counted"
    )
