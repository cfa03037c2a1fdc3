"""`metrics_mode=log`: each measurement as a line of ts_metrics.log or model_metrics.log."""

import functools
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from app.logfiles.events import worker_name
from app.logfiles.files import stamp_of_ms
from app.logfiles.writer import log_file
from app.metrics.catalog import UNITS
from app.metrics.declared import Declared
from app.metrics.series import Labels
from app.metrics.store import MAX_TEXT_CHARS, Reading
from workers.job import Job
from workers.messages import Sample
from workers.spec import ModelSpec

Form = tuple[str, str] | None  # What comes before a metric's value, and after. None if it is not logged.

_HOST: Labels = (("Level", "Host"), ("Hostname", ""))
_SEPARATORS = re.compile(r"[|,\x00-\x1f\x7f-\x9f\u2028\u2029]")


class MetricLog:
    """The public methods only queue their facts. The others run in the thread that writes the files."""

    def __init__(self, folder: Path, declared: Declared, *, auto_detect: bool) -> None:
        self._server_file = log_file(folder / "ts_metrics.log")
        self._model_file = log_file(folder / "model_metrics.log")
        self._declared = declared
        self._auto_detect = auto_detect
        self._hostname = socket.gethostname()
        self._server_form = functools.lru_cache(4096)(self._make_server_form)
        self._prediction_forms = functools.lru_cache(4096)(self._make_prediction_forms)
        self._response_line = functools.lru_cache(4)(self._make_response_line)
        self._model_form = functools.lru_cache(4096)(self._make_model_form)

    def response_sent(self, name: str) -> None:
        self._server_file.add(self._response_line, _now_ms(), name)

    def prediction_finished(self, name: str, version: str | None, *seconds: float) -> None:
        """`seconds` has the total time, the time in the queue and the overhead. A refusal has none."""
        self._server_file.add(self._prediction_lines, _now_ms(), name, version or "default", seconds)

    def worker_loaded(self, spec: ModelSpec, worker_id: int, load_s: float) -> None:
        labels = (("WorkerName", worker_name(worker_id, spec.label)), *_HOST)
        self._server_file.add(self._server_lines, _now_ms(), [("WorkerLoadTime", labels, load_s * 1e3)])

    def batch_finished(self, spec: ModelSpec, handler_s: float, jobs: Sequence[Job]) -> None:
        labels = (("ModelName", spec.name), ("Level", "Model"))
        self.recorded([Sample("PredictionTime", "gauge", "ms", labels, round(handler_s * 1e3, 2))], jobs)

    def recorded(self, samples: Sequence[Sample], jobs: Sequence[Job]) -> None:
        self._model_file.add(self._model_lines, _now_ms(), samples, [job.request.id for job in jobs])

    def follow(self, read: Callable[[], Iterable[Reading]], every_s: float) -> None:
        """Log these readings now and then, for as long as the process lasts."""

        def run() -> None:
            while True:
                self._server_file.add(self._server_lines, _now_ms(), list(read()))
                time.sleep(every_s)

        threading.Thread(target=run, name="system-metrics", daemon=True).start()

    def _make_response_line(self, epoch_ms: int, name: str) -> str:
        return self._server_lines(epoch_ms, [(name, _HOST, 1.0)])

    def _prediction_lines(self, epoch_ms: int, name: str, version: str, seconds: Sequence[float]) -> str:
        values: Sequence[object] = ("1.0",)
        if seconds:
            total_s, queue_s, overhead_s = seconds
            total_us, queue_us = round(total_s * 1e9) / 1e3, round(queue_s * 1e9) / 1e3
            # The last two are whole milliseconds, as TorchServe's are.
            values = "1.0", total_us, queue_us, f"{int(queue_s * 1e3)}.0", f"{int(overhead_s * 1e3)}.0"
        return _lines(epoch_ms, zip(self._prediction_forms(name, version), values, strict=False))

    def _server_lines(self, epoch_ms: int, values: Iterable[tuple[str, Labels, float]]) -> str:
        forms = [(self._server_form(name, labels), float(value)) for name, labels, value in values]
        return _lines(epoch_ms, forms)

    def _model_lines(self, epoch_ms: int, samples: Sequence[Sample], request_ids: list[str]) -> str:
        values = [
            (form, float(value))
            for name, _, unit, labels, value in samples
            if (form := self._model_form(name, unit, labels))
        ]
        return _lines(epoch_ms, values, f"requestID:{','.join(request_ids)}," if request_ids else "")

    def _make_prediction_forms(self, name: str, version: str) -> list[Form]:
        labels = (("model_name", name), ("model_version", version), ("hostname", ""))
        return [
            self._server_form("ts_inference_requests_total", labels),
            self._server_form("ts_inference_latency_microseconds", labels),
            self._server_form("ts_queue_latency_microseconds", labels),
            self._server_form("QueueTime", _HOST),
            self._server_form("WorkerThreadTime", _HOST),
        ]

    def _make_server_form(self, name: str, labels: Labels) -> Form:
        if (declared := self._declared.server.get(name)) is None:
            return None
        # The last label is the host's name, which has a place of its own in the line.
        return self._form(name, declared.unit or UNITS[name], declared.relabel(labels)[:-1])

    def _make_model_form(self, name: str, unit: str, labels: Labels) -> Form:
        if declared := self._declared.model.get(name):
            return self._form(name, declared.unit or unit, declared.relabel(labels))
        return self._form(name, unit, labels) if self._auto_detect else None

    def _form(self, name: str, unit: str, labels: Labels) -> Form:
        dimensions = ",".join(f"{_field(key)}:{_field(value)}" for key, value in labels)
        return f"{_field(name)}.{_field(unit)}:", f"|#{dimensions}|#hostname:{self._hostname},"


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _lines(epoch_ms: int, values: Iterable[tuple[Form, object]], request_ids: str = "") -> str:
    start, end = stamp_of_ms(epoch_ms), f"{request_ids}timestamp:{epoch_ms // 1000}\n"
    return "".join([f"{start} - {form[0]}{value}{form[1]}{end}" for form, value in values if form])


def _field(text: str) -> str:
    return _SEPARATORS.sub("_", text[:MAX_TEXT_CHARS])
