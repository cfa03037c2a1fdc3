"""What a handler knows of its model and of the requests in the current batch."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

MAX_STAGES = 32  # In one call. The time of any more goes to the last.


class RowChannel(Protocol):
    """The way back to the clients of the batch that is running."""

    def send(self, results: dict[int, Any]) -> None: ...

    def client_left(self, idx: int) -> bool: ...


class RequestProcessor:
    """One request's headers, and the status and headers of its response."""

    # One of these is made for every request, so what is rarely set lives on the class.
    _status_code = 200
    _reason_phrase: str | None = None
    failed_row: int | None = None  # The index for which the handler has set an error's status.

    def __init__(self, request_header: dict[str, Any]) -> None:
        self._properties = request_header
        self._response_header: dict[str, str] = {}

    def get_request_properties(self) -> dict[str, Any]:
        """Every read of a request header comes through here, so that the server can decode them late."""
        return self._properties

    @property
    def _request_header(self) -> dict[str, Any]:  # Published handlers reach for this private name.
        return self.get_request_properties()

    def get_request_property(self, key: str) -> Any:
        return self.get_request_properties().get(key)

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self._status_code = code
        self._reason_phrase = reason_phrase

    def get_response_status_code(self) -> int:
        return self._status_code

    def get_response_status_phrase(self) -> str | None:
        return self._reason_phrase

    def add_response_property(self, key: str, value: str) -> None:
        self._response_header[key] = value

    def get_response_header(self, key: str) -> str | None:
        return self._response_header.get(key)

    def get_response_headers(self) -> dict[str, str]:
        return self._response_header


class Context:
    """One for each worker, for its whole life. `idx` is always a request's position in the batch."""

    def __init__(
        self,
        model_name: str,
        model_dir: str,
        manifest: dict[str, Any] | None,
        batch_size: int,
        gpu: int | None,
        mms_version: str,
        limit_max_image_pixels: bool = True,
        metrics: Any = None,
        model_yaml_config: dict[str, Any] | None = None,
    ) -> None:
        self.model_name = model_name
        self.manifest = manifest
        self.metrics = metrics
        self.model_yaml_config = model_yaml_config
        self.system_properties: dict[str, Any] = {
            "model_dir": model_dir,
            "gpu_id": gpu,
            "batch_size": batch_size,
            "server_name": "MMS",
            "server_version": mms_version,
            "limit_max_image_pixels": limit_max_image_pixels,
        }
        self.request_ids: dict[int, str] | None = None
        self.request_processor: Sequence[RequestProcessor] | None = None
        self.stopping_criteria: Sequence[Callable[[Any], bool | None]] | None = None
        self.cl_socket: RowChannel | None = None
        self.stage_marks: list[tuple[str, float]] = []  # When each stage of this call began.
        self.header_key_sequence_id = os.getenv("TS_REQUEST_SEQUENCE_ID", "ts_request_sequence_id")
        self.header_key_sequence_start = os.getenv("TS_REQUEST_SEQUENCE_START", "ts_request_sequence_start")
        self.header_key_sequence_end = os.getenv("TS_REQUEST_SEQUENCE_END", "ts_request_sequence_end")

    def begin_stage(self, name: str) -> None:
        """Count the time from here to the next stage under this name, in metrics and traces."""
        if len(self.stage_marks) < MAX_STAGES:
            self.stage_marks.append((name, time.perf_counter()))

    def _request(self, idx: int) -> RequestProcessor:
        if self.request_processor is None:
            raise RuntimeError("No request is being handled, so there is no response to read or change")
        return self.request_processor[idx]

    def get_request_id(self, idx: int = 0) -> str | None:
        return None if self.request_ids is None else self.request_ids.get(idx)

    def get_request_header(self, idx: int, key: str) -> Any:
        """None when the header is absent, and while the model loads."""
        if self.request_processor is None:
            return None
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, Any]:
        return self._request(idx).get_request_properties()

    def get_sequence_id(self, idx: int) -> str | None:
        sequence_id: str | None = self.get_request_header(idx, self.header_key_sequence_id)
        return sequence_id

    def client_disconnected(self, idx: int = 0) -> bool:
        """Whether nobody waits for this request's answer any longer. TorchServe has no such call."""
        return self.cl_socket is not None and self.cl_socket.client_left(idx)

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self._request(idx).add_response_property(key, value)

    def get_response_headers(self, idx: int) -> dict[str, str]:
        return self._request(idx).get_response_headers()

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self._request(idx).get_response_header("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        # Under an envelope several rows share a request, and one's success must not hide another's error.
        if (request := self._request(idx)).failed_row in (None, idx):
            request.report_status(code, phrase)
            request.failed_row = idx if int(code or 200) >= 400 else None

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for request in self.request_processor or ():
            request.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        request = self._request(idx)
        return request.get_response_status_code(), request.get_response_status_phrase()
