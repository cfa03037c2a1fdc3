"""The Prometheus endpoint, with built-in metrics and those a handler adds."""

import re

import pytest

from tests.conformance.harness import Server, wait_for

HANDLER = """
    from ts.metrics.dimension import Dimension
    from ts.metrics.metric_type_enum import MetricTypes

    def handle(data, context):
        if data is None:
            return None
        metrics = context.metrics
        if context.get_request_header(0, "x-emit"):
            metrics.add_counter("Images", 2, dimensions=[Dimension("Camera", "front")])
            metrics.add_time("DecodeTime", 12.5, None, "ms")
            metrics.add_size("InputSize", 3, unit="kB")
            metrics.add_percent("Confidence", 90)
            metrics.add_metric("Score", 0.25, "score", metric_type=MetricTypes.HISTOGRAM)
            made = metrics.add_metric_to_cache("Tokens", "count", ["Stage"], MetricTypes.COUNTER)
            made.add_or_update(5, ["prefill"])
        return ["ok"]
"""

DECLARED = """
dimensions:
  - &model "ModelName"
  - &level "Level"
ts_metrics:
  counter:
    - {name: Requests2XX, unit: Count, dimensions: [*level, Hostname]}
  gauge:
    - {name: MemoryUsed, unit: Megabytes, dimensions: [*level, Hostname]}
model_metrics:
  counter:
    - {name: Images, unit: count, dimensions: [Camera, *model, *level]}
  gauge:
    - {name: DecodeTime, unit: ms, dimensions: [*model, *level]}
"""


def scrape(server, **params):
    """Return the exposition as a list of (name, labels, value)."""
    text = server.metrics.get("/metrics", params=params).text
    return [
        (name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
        for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
    ]


def total(server, name, **labels):
    return sum(
        value for found, has, value in scrape(server) if found == name and labels.items() <= has.items()
    )


def expect(server, name, value, **labels):
    """Metrics may be recorded after the response has gone out, so wait for the value."""
    wait_for(lambda: total(server, name, **labels) == value, f"{name}{labels} to be {value}", 20)


@pytest.fixture(scope="class")
def server():
    properties = {"metrics_mode": "prometheus", "model_metrics_auto_detect": True}
    with Server(properties) as server:
        server.deploy("m", HANDLER)
        for path in "m", "m", "m/1.0":
            server.predict(path, headers={"x-emit": "yes"})
        yield server


class TestPrometheusMode:
    def test_exposition_format(self, server):
        response = server.metrics.get("/metrics")
        assert response.headers["content-type"].startswith("text/plain")
        for line in "ts_inference_requests_total counter", "Requests2XX counter", "QueueTime gauge":
            assert f"# TYPE {line}\n" in response.text

    def test_requests_are_counted_by_the_version_in_the_url(self, server):
        expect(server, "ts_inference_requests_total", 2, model_name="m", model_version="default")
        expect(server, "ts_inference_requests_total", 1, model_name="m", model_version="1.0")

    def test_built_in_metrics_and_their_labels(self, server):
        expected = {
            "ts_inference_requests_total": {"model_name", "model_version", "hostname"},
            "ts_inference_latency_microseconds": {"model_name", "model_version", "hostname"},
            "ts_queue_latency_microseconds": {"model_name", "model_version", "hostname"},
            "Requests2XX": {"Level", "Hostname"},
            "QueueTime": {"Level", "Hostname"},
            "WorkerLoadTime": {"WorkerName", "Level", "Hostname"},
            "PredictionTime": {"ModelName", "Level", "Hostname"},
        }
        wait_for(lambda: set(expected) <= {name for name, _, _ in scrape(server)}, "every metric", 20)
        assert {name: set(labels) for name, labels, _ in scrape(server) if name in expected} == expected
        assert total(server, "ts_inference_latency_microseconds") > 0

    def test_client_errors_are_counted(self, server):
        before = total(server, "Requests4XX")
        server.predict("absent")
        expect(server, "Requests4XX", before + 1, Level="Host")

    def test_name_filter(self, server):
        wanted = ["ts_inference_requests_total", "Requests2XX"]
        assert {name for name, _, _ in scrape(server, **{"name[]": wanted})} == set(wanted)

    def test_custom_counters_add_up_and_gauges_keep_the_last_value(self, server):
        expect(server, "Images", 6, Camera="front", ModelName="m", Level="Model")
        expect(server, "Tokens", 15, Stage="prefill")
        for name, value in ("DecodeTime", 12.5), ("InputSize", 3), ("Confidence", 90):
            expect(server, name, value, ModelName="m", Level="Model")

    def test_custom_histogram(self, server):
        expect(server, "Score_count", 3, ModelName="m")
        expect(server, "Score_sum", 0.75, ModelName="m")
        expect(server, "Score_bucket", 3, le="+Inf")


def test_metrics_declared_in_a_metrics_config_and_system_metrics(tmp_path):
    (tmp_path / "metrics.yaml").write_text(DECLARED)
    properties = {
        "metrics_mode": "prometheus",
        "metrics_config": tmp_path / "metrics.yaml",
        "disable_system_metrics": None,
    }
    with Server(properties) as server:
        server.deploy("m", HANDLER)
        server.predict("m", headers={"x-emit": "yes"})
        expect(server, "Images", 2, Camera="front", ModelName="m", Level="Model")
        expect(server, "DecodeTime", 12.5, ModelName="m")
        wait_for(lambda: total(server, "MemoryUsed", Level="Host") > 0, "system metrics")
