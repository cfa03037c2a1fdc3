import math
import socket
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from app.config.settings import Settings, SettingsError
from app.metrics import catalog
from app.metrics.collector import Metrics
from app.metrics.model import MAX_CUSTOM_SERIES
from app.metrics.store import Reading
from tests.app.metrics.exposition import Scrape
from workers.spec import ModelSpec

HOST = socket.gethostname()


def spec(name="m", version="1.0"):
    return ModelSpec(name=name, version=version, model_dir=Path("/model"), handler="handler.py")


M = spec()


class EmptyQueue(list):
    limit = 100


def collector(**options):
    return Metrics(Settings(**{"disable_system_metrics": True, **options}))


def scrape(metrics, specs=(M,), names=(), more=()):
    idle = {
        "workers": [],
        "all_workers": [],
        "low_backlog": 0,
        "backlog": 0,
        "target": 0,
        "status": None,
        "used_at": 1,
    }
    pools = [SimpleNamespace(spec=spec, queue=EmptyQueue(), size=None, **idle) for spec in specs]
    return Scrape(anyio.run(metrics.scrape, SimpleNamespace(pools=pools), names, more))


def record(metrics, name, value, kind="counter", labels=(), spec=M):
    metrics.recorded(spec, [(name, kind, "count", labels, value)])


def test_responses_are_counted_by_class_of_status():
    metrics = collector()
    for status in 200, 202, 307, 400, 499, 500:
        metrics.response_sent(status)
    found = scrape(metrics)
    assert [found.value(f"Requests{n}XX", Level="Host", Hostname=HOST) for n in (2, 4, 5)] == [3, 2, 1]


def test_times_are_in_the_unit_that_each_name_promises():
    metrics = collector()
    metrics.batch_finished(M, 2, 0.25)
    metrics.prediction_finished(M, None, 1.0, 0.5)
    found = scrape(metrics)
    assert found.value("ts_inference_latency_microseconds", model_version="default") == 1e6
    assert found.value("ts_queue_latency_microseconds", model_version="default") == 5e5
    assert [found.value(name) for name in ("QueueTime", "PredictionTime", "WorkerThreadTime")] == [
        500,
        250,
        250,
    ]
    assert found.value("relight_queue_wait_seconds_sum") == 0.5
    assert found.value("relight_handler_duration_seconds_sum") == 0.25


def test_a_refusal_is_counted_and_makes_no_histogram_look_faster():
    metrics = collector()
    metrics.prediction_finished(M, None, 0.001, None)
    metrics.request_answered(M, 503)
    found = scrape(metrics)
    assert found.value("relight_requests_total", status="503") == 1
    assert found.value("ts_inference_requests_total", model_version="default") == 1
    assert "relight_response_seconds" not in found.text
    assert found.value("relight_queue_wait_seconds_count") == 0


def test_buckets_are_cumulative_and_include_their_bound():
    metrics = collector()
    for size in 1, 2, 3, 1000:
        metrics.batch_finished(M, size, 0.1)
    found = scrape(metrics)
    buckets = {s.labels["le"]: s.value for s in found.find("relight_batch_size_bucket")}
    assert [buckets[le] for le in ("1.0", "2.0", "4.0", "256.0", "+Inf")] == [1, 2, 3, 3, 4]
    assert (found.value("relight_batch_size_count"), found.value("relight_batch_size_sum")) == (4, 1006)


@pytest.mark.parametrize("name", ["relight_batch_size", "relight_batch_size_bucket"])
def test_a_filter_selects_a_histogram_by_any_of_its_names(name):
    assert scrape(collector(), names=[name, "absent"]).types == {"relight_batch_size": "histogram"}


def test_label_values_come_back_as_they_were_given():
    metrics, text = collector(), 'a"b\\c\nd} 1\n# TYPE é'
    record(metrics, "9 lives/s", 1, labels=(("my label", text), ("__name__", "x")))
    assert scrape(metrics).value("_9_lives_s", my_label=text, _name__="x") == 1


def test_labels_in_another_order_or_empty_are_the_same_series():
    metrics = collector()
    for labels in (("a", "1"), ("b", "2")), (("b", "2"), ("c", ""), ("a", "1")):
        record(metrics, "Hits", 1, labels=labels)
    assert scrape(metrics).value("Hits") == 2


NAMES = st.text(st.characters(), max_size=4) | st.sampled_from(["x", "x_sum", "le", "Hostname", "QueueTime"])
LABELS = st.lists(st.tuples(NAMES, NAMES | st.sampled_from(["\ud800", "?"])), max_size=3).map(tuple)
KINDS = st.sampled_from(["counter", "gauge", "histogram", "summary"])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(NAMES, KINDS, NAMES, LABELS, st.floats() | NAMES | st.none()), max_size=8))
@example([("", "histogram", "", (), 0.0)])
def test_nothing_that_a_handler_records_breaks_the_exposition(samples):
    metrics = collector()
    metrics.recorded(M, samples)
    assert scrape(metrics).value("Requests2XX") == 0
    assert scrape(metrics, specs=[]).types.keys() <= catalog.BUILT_IN.keys()


@pytest.mark.parametrize("value", [math.nan, math.inf, -1, "many", None, 10**400], ids=lambda v: repr(v)[:6])
def test_a_bad_value_leaves_a_counter_as_it_was_and_warns_once(value, caplog):
    metrics = collector()
    for each in 2, value, value:
        record(metrics, "Hits", each)
    assert scrape(metrics).value("Hits") == 2
    [warning] = caplog.messages
    assert "m/1.0" in warning and "'Hits'" in warning


def test_a_gauge_may_be_nan():
    metrics = collector()
    record(metrics, "Loss", math.nan, "gauge")
    assert math.isnan(scrape(metrics).value("Loss"))


@pytest.mark.parametrize(
    ("name", "kind", "labels", "reason"),
    [
        ("Requests2XX", "counter", (), "the server has a metric of that name"),
        ("Score", "gauge", (), "a histogram already has that name"),
        ("Score_count", "counter", (), "already writes Score_count"),
        ("Hits", "counter", (("text", "x" * 257),), "over 256 characters"),
        ("Hits", "counter", tuple((f"d{n}", "x") for n in range(33)), "more than 32 dimensions"),
        ("Hits", "counter", (("n", 1),), "not text"),
    ],
)
def test_a_metric_that_cannot_be_exported_is_dropped_with_the_reason(name, kind, labels, reason, caplog):
    metrics = collector()
    record(metrics, "Score", 1, "histogram")
    before = scrape(metrics).text
    record(metrics, name, 5, kind, labels)
    assert scrape(metrics).text == before
    assert reason in caplog.text


def test_a_model_with_too_many_series_keeps_its_first_and_crowds_out_no_other(caplog):
    metrics, other = collector(), spec("other")
    for user in (*range(MAX_CUSTOM_SERIES + 50), 0):
        record(metrics, "Hits", 1, labels=(("user", str(user)),))
    record(metrics, "Misses", 1, spec=other)
    found = scrape(metrics, [M, other])
    assert len(found.find("Hits")) == MAX_CUSTOM_SERIES
    assert (found.value("Hits", user="0"), found.value("Misses")) == (2, 1)
    assert len(caplog.messages) == 1


def test_a_series_that_versions_share_lasts_until_the_last_of_them_goes():
    metrics, newer = collector(), spec(version="2.0")
    for each in M, newer:
        metrics.prediction_finished(each, None, 0.1, 0)
        record(metrics, "Hits", 1, spec=each)
    found = scrape(metrics, [newer])
    assert found.value("Hits") == found.value("ts_inference_requests_total", model_version="default") == 2
    assert 'model_version="1.0"' not in found.text
    assert not {"Hits", "PredictionTime", "ts_inference_requests_total"} & scrape(metrics, []).types.keys()
    record(metrics, "Hits", 1, "gauge")
    assert scrape(metrics).types["Hits"] == "gauge"


DECLARED = """
dimensions: [&level Tier]
ts_metrics:
  counter:
    - {name: Requests2XX, unit: Count, dimensions: [*level, host name]}
  gauge:
model_metrics:
  histogram:
    - {name: Decode, unit: ms, dimensions: [Model, *level]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_metrics_config_chooses_metrics_and_names_their_labels(tmp_path, encoding, caplog):
    file = tmp_path / "metrics.yaml"
    file.write_text(DECLARED, encoding=encoding, newline="\r\n")
    metrics = collector(metrics_config=file, model_metrics_auto_detect=False)
    record(metrics, "Decode", 3, "gauge", (("ModelName", "m"), ("Level", "Model")))
    record(metrics, "Decode", 4, "gauge", (("Stage", "odd"),))
    record(metrics, "Undeclared", 1)
    metrics.request_answered(M, 200, 0.2, 0.1)
    metrics.copy_ended(M, "200", 0.1)
    metrics.compared(M, "same", 0.1)
    metrics.batch_finished(M, 1, 0.1, stages=[("predict", 0.1)])
    elsewhere = "relight_jobs", "relight_rolled_back", "relight_shadow_largest_difference"
    found = scrape(metrics, more=[Reading(name, (("model_name", "m"),), 1) for name in elsewhere])
    assert found.types.keys() == {"Requests2XX", "Decode", *catalog.OURS}
    assert found.value("Requests2XX", Tier="Host", host_name=HOST) == 0
    assert found.value("Decode_sum", Model="m", Tier="Model", Hostname=HOST) == 3
    assert found.value("Decode_sum", Stage="odd") == 4
    assert "model_metrics_auto_detect is off" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("a: [", "cannot be read"),
        ("a: 2024-13-45", "cannot be read"),
        ("- a list", "expected ts_metrics and model_metrics"),
        ("model_metrics: {summary: []}", "model_metrics.summary"),
        ("ts_metrics: {gauge: [{unit: ms}]}", "ts_metrics.gauge.0.name"),
    ],
)
def test_a_bad_metrics_config_is_refused_with_the_cause(tmp_path, text, cause):
    file = tmp_path / "metrics.yaml"
    if text:
        file.write_text(text)
    with pytest.raises(SettingsError, match=cause):
        collector(metrics_config=file)


def test_every_built_in_metric_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    assert [name for name in catalog.BUILT_IN if f"`{name}`" not in page] == []


def test_a_metric_that_is_dropped_for_its_dimensions_leaves_its_name_free():
    metrics = collector()
    record(metrics, "Hits", 1, kind="gauge", labels=(("user", b"bytes"),))
    record(metrics, "Hits", 2)
    assert scrape(metrics).value("Hits") == 2
