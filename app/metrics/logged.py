"""`metrics_mode=log`: each measurement as a line of ts_metrics.log or model_metrics.log."""

import functools
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from app.logfiles.events import worker_name
from app.logfiles.files import stamp
from app.logfiles.writer import log_file
from app.metrics.catalog import UNITS
from app.metrics.declared import Declared
from app.metrics.series import Labels
from app.metrics.store import MAX_TEXT_CHARS, Reading
from workers.job import Job
from workers.messages import Sample
from workers.spec import ModelSpec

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
        self._model_form = functools.lru_cache(4096)(self._make_model_form)

    def response_sent(self, name: str) -> None:
        self._server_file.add(self._server_lines, time.time(), ((name, _HOST, 1.0),))

    def prediction_finished(self, name: str, version: str | None, *seconds: float) -> None:
        """`seconds` has the total time, the time in the queue and the overhead. A refusal has none."""
        self._server_file.add(self._prediction_lines, time.time(), name, version or "default", seconds)

    def worker_loaded(self, spec: ModelSpec, worker_id: int, load_s: float) -> None:
        labels = (("WorkerName", worker_name(worker_id, spec.label)), *_HOST)
        self._server_file.add(self._server_lines, time.time(), [("WorkerLoadTime", labels, load_s * 1e3)])

    def batch_finished(self, spec: ModelSpec, handler_s: float, jobs: Sequence[Job]) -> None:
        labels = (("ModelName", spec.name), ("Level", "Model"))
        self.recorded([Sample("PredictionTime", "gauge", "ms", labels, round(handler_s * 1e3, 2))], jobs)

    def recorded(self, samples: Sequence[Sample], jobs: Sequence[Job]) -> None:
        self._model_file.add(self._model_lines, time.time(), samples, [job.request.id for job in jobs])

    def follow(self, read: Callable[[], Iterable[Reading]], every_s: float) -> None:
        """Log these readings now and then, for as long as the process lasts."""

        def run() -> None:
            while True:
                self._server_file.add(self._server_lines, time.time(), list(read()))
                time.sleep(every_s)

        threading.Thread(target=run, name="system-metrics", daemon=True).start()

    def _prediction_lines(self, moment: float, name: str, version: str, seconds: Sequence[float]) -> str:
        labels = (("model_name", name), ("model_version", version), ("hostname", ""))
        values: list[tuple[str, Labels, float]] = [("ts_inference_requests_total", labels, 1.0)]
        if seconds:
            total_s, queue_s, overhead_s = seconds
            values += [
                ("ts_inference_latency_microseconds", labels, round(total_s * 1e6, 3)),
                ("ts_queue_latency_microseconds", labels, round(queue_s * 1e6, 3)),
                ("QueueTime", _HOST, queue_s * 1e3 // 1),  # Whole numbers, as TorchServe's are.
                ("WorkerThreadTime", _HOST, overhead_s * 1e3 // 1),
            ]
        return self._server_lines(moment, values)

    def _server_lines(self, moment: float, values: Iterable[tuple[str, Labels, float]]) -> str:
        start, end = f"{stamp(moment)} - ", f"timestamp:{int(moment)}\n"
        return "".join(
            f"{start}{form[0]}{float(value)}{form[1]}{end}"
            for name, labels, value in values
            if (form := self._server_form(name, labels))
        )

    def _model_lines(self, moment: float, samples: Sequence[Sample], request_ids: list[str]) -> str:
        start, end = f"{stamp(moment)} - ", f"timestamp:{int(moment)}\n"
        end = f"requestID:{','.join(request_ids)},{end}" if request_ids else end
        return "".join(
            f"{start}{form[0]}{float(value)}{form[1]}{end}"
            for name, _, unit, labels, value in samples
            if (form := self._model_form(name, unit, labels))
        )

    def _make_server_form(self, name: str, labels: Labels) -> tuple[str, str] | None:
        if (declared := self._declared.server.get(name)) is None:
            return None
        # The last label is the host's name, which has a place of its own in the line.
        return self._form(name, declared.unit or UNITS[name], declared.relabel(labels)[:-1])

    def _make_model_form(self, name: str, unit: str, labels: Labels) -> tuple[str, str] | None:
        if declared := self._declared.model.get(name):
            return self._form(name, declared.unit or unit, declared.relabel(labels))
        return self._form(name, unit, labels) if self._auto_detect else None

    def _form(self, name: str, unit: str, labels: Labels) -> tuple[str, str]:
        """What comes before a metric's value, and what comes after it."""
        dimensions = ",".join(f"{_field(key)}:{_field(value)}" for key, value in labels)
        return f"{_field(name)}.{_field(unit)}:", f"|#{dimensions}|#hostname:{self._hostname},"


def _field(text: str) -> str:
    return _SEPARATORS.sub("_", text[:MAX_TEXT_CHARS])
