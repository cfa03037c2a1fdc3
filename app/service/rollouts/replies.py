"""What a reply says, apart from how it was encoded, cut into pieces or labelled. Keep it off the loop."""

import base64
import contextlib
import io
import json
import math
import re
import zipfile
from collections.abc import Callable
from typing import Any

from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.handling.envelopes import arrays
from workers.messages import Reply

MAX_NUMBERS = 2**20  # In one reply.
MAX_PARTS = 2**17  # Lists, objects and texts in one reply's JSON. The parser never pauses between these.

_BYTES_IN_A_TURN = 2**15
_SEEMS_JSON = re.compile(rb"\s*[\[{]")
_OIP_LABELS = ("id", "model_name", "model_version")
# OpenAI's API labels each reply with these, and llama.cpp adds its timings.
_OPENAI_LABELS = ("id", "created", "model", "system_fingerprint", "timings")
_TEXTS = ("text", "content", "reasoning", "reasoning_content", "arguments")  # Pieces continue these.
_STORAGES = {b"Half": "<f2", b"Float": "<f4", b"Double": "<f8"}


class TooManyValues(Exception):
    pass


class Reader:
    """For one reply. Whatever it cannot read stays bytes, which are compared for equality."""

    def __init__(self, pause: Callable[[], None]) -> None:
        self._pause = pause
        self._numbers = self._parts = 0

    def value_of(self, pieces: list[Reply]) -> Any:
        """Raises TooManyValues or RecursionError."""
        content_type = pieces[0].content_type
        media_type = content_type.partition(";")[0].strip().lower()
        if len(pieces) > 1 and (content_type == codec.LOOSE_JSON or _header_length(pieces[0])):
            return self._stream([self._whole(piece, piece.body) for piece in pieces if piece.body])
        body = b"".join(piece.body for piece in pieces)
        if media_type == "application/x-ndjson":
            return self._stream([self._json(line) for line in self._lines(body) if line.strip()])
        if media_type == "text/event-stream":
            events = self._events(body)
            documents = [self._json(event) for event in events]
            is_text = any(isinstance(each, bytes) for each in documents)
            return b"".join(events) if is_text else self._stream(documents)
        return self._whole(pieces[0], body)

    def _whole(self, head: Reply, body: bytes) -> Any:
        if length := _header_length(head):
            with contextlib.suppress(BadRequest, TypeError, ValueError):
                return self._tensors(*oip.split(body, length, self._loads))
        if head.content_type.startswith("text/") and not _SEEMS_JSON.match(body):
            return body  # As text, 1.10 is not 1.1.
        return self._file(body)

    def _file(self, body: bytes) -> Any:
        if body.startswith(b"\x93NUMPY"):
            from workers.handling.native.values import Misfit, read_npy

            with contextlib.suppress(Misfit):
                return self._counted(read_npy(body))
        if body.startswith(b"PK\x03\x04"):
            with contextlib.suppress(zipfile.BadZipFile, KeyError, ValueError, RuntimeError, EOFError):
                return self._saved_tensor(body)
        return self._json(body)

    def _json(self, body: bytes) -> Any:
        try:
            value = self._loads(body)
        except ValueError:
            return body
        if isinstance(value, dict) and "outputs" in value and "model_name" in value:
            with contextlib.suppress(BadRequest, TypeError, ValueError):
                return self._tensors(value, memoryview(b""))
        if isinstance(value, dict) and _is_openais(value):
            return self._openai(value)
        return value

    def _loads(self, body: bytes) -> Any:
        self._pause()
        if _SEEMS_JSON.match(body):
            self._count(body.count(b","), body.count(b"[") + body.count(b"{") + body.count(b'"') // 2)
        if len(body) <= _BYTES_IN_A_TURN:
            return codec.loads(body)

        def pausing(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def hook(found: Any) -> Any:
                self._pause()
                return convert(found)

            return hook

        return json.loads(body, object_hook=pausing(dict), parse_float=pausing(float), parse_int=pausing(int))

    def _count(self, numbers: int = 0, parts: int = 0) -> None:
        self._numbers += numbers
        self._parts += parts
        if self._numbers > MAX_NUMBERS or self._parts > MAX_PARTS:
            raise TooManyValues

    def _counted(self, array: Any) -> Any:
        self._count(array.size)
        return array

    def _tensors(self, header: dict[str, Any], raw: memoryview) -> dict[str, Any]:
        """The outputs in a message of the Open Inference Protocol, without its id, name and version."""
        for entry in _objects_in(header.get("outputs")):
            if entry.get("datatype") == "BYTES":  # Parsing reads its elements one by one.
                self._count(parts=math.prod(size for size in entry.get("shape", ()) if type(size) is int))
        outputs = {}
        for tensor in oip.parse(header, raw, "outputs").tensors:
            if tensor.datatype == "BYTES":
                outputs[tensor.name] = {
                    "shape": tensor.shape,
                    "data": [self._file(each) if _is_file(each) else each for each in tensor.strings()],
                }
            elif isinstance(tensor.data, bytes):
                outputs[tensor.name] = self._counted(arrays.to_numpy(tensor))
            else:
                if "FP" in tensor.datatype:  # JSON has null for NaN.
                    tensor.data = [float("nan") if each is None else each for each in tensor.data]
                outputs[tensor.name] = arrays.to_numpy(tensor)
        return {key: each for key, each in header.items() if key not in _OIP_LABELS} | {"outputs": outputs}

    def _saved_tensor(self, body: bytes) -> Any:
        """What `torch.save` writes for one tensor of floats. Its pickle is compared, and never loaded."""
        import numpy as np

        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            files = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            if "data/1" in files or any(each.compress_type for each in files.values()):
                return body
            layout, data = archive.read(files["data.pkl"]), archive.read(files["data/0"])
        if not (storage := re.search(rb"torch\n(Half|Float|Double)Storage\n", layout)):
            return body
        return {"layout": layout, "data": self._counted(np.frombuffer(data, _STORAGES[storage[1]]))}

    def _openai(self, document: dict[str, Any]) -> dict[str, Any]:
        """An engine's reply, without what is new each time, and with its base64 vectors as numbers."""
        import numpy as np

        for item in _objects_in(document.get("data")):
            if isinstance(item.get("embedding"), str):
                with contextlib.suppress(ValueError):
                    data = base64.b64decode(item["embedding"], validate=True)
                    item["embedding"] = self._counted(np.frombuffer(data, "<f4"))
        for choice in _objects_in(document.get("choices")):
            for message in _objects_in([choice.get("message"), choice.get("delta")]):
                for call in _objects_in(message.get("tool_calls")):
                    call.pop("id", None)
        for usage in _objects_in([document.get("usage")]):
            usage.pop("prompt_tokens_details", None)  # It says what the engine's cache happened to hold.
        return {key: value for key, value in document.items() if key not in _OPENAI_LABELS}

    def _lines(self, body: bytes) -> list[bytes]:
        self._count(parts=body.count(b"\n"))
        return body.splitlines()

    def _events(self, body: bytes) -> list[bytes]:
        """The data of each server-sent event."""
        events, lines = [], []
        for line in [*self._lines(body), b""]:
            self._pause()
            if line.startswith(b"data:"):
                lines.append(line[5:].removeprefix(b" "))
            elif lines and not line:
                events.append(b"\n".join(lines))
                lines = []
        return [event for event in events if event != b"[DONE]"]

    def _stream(self, documents: list[Any]) -> Any:
        """Pieces of text are joined, wherever they were cut. Any other stream is the list of its values."""
        if all(isinstance(each, str) for each in documents):
            return "".join(documents)
        if not all(isinstance(each, dict) for each in documents):
            return documents
        if not any("text" in each or "choices" in each for each in documents):
            return documents
        return self._by_index(documents)

    def _by_index(self, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The pieces of several choices, or of several tool calls, come in any order."""
        groups: dict[int, list[dict[str, Any]]] = {}
        for part in parts:
            self._pause()
            groups.setdefault(index if type(index := part.get("index")) is int else 0, []).append(part)
        return [self._joined(groups[index]) for index in sorted(groups)]

    def _joined(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        by_key: dict[str, list[Any]] = {}
        for key, value in (member for part in parts for member in part.items()):
            self._pause()
            if not isinstance(value, str | None) or value:
                by_key.setdefault(key, []).append(value)
        return {key: self._continued(key, values) for key, values in by_key.items()}

    def _continued(self, key: str, values: list[Any]) -> Any:
        kinds = set(map(type, values))
        if kinds == {str} and key in _TEXTS:
            return "".join(values)
        if kinds == {dict}:
            return self._joined(values)
        if kinds == {list}:
            items = [item for each in values for item in each]
            is_indexed = key in ("choices", "tool_calls") and all("index" in i for i in _objects_in(items))
            return self._by_index(items) if is_indexed and _objects_in(items) == items else items
        if len(kinds) == 1 and kinds <= {str, int, bool} and len(set(values)) == 1:  # Each piece repeats it.
            return values[:1]
        return values


def _header_length(reply: Reply) -> bytes | None:
    return dict(reply.headers).get(oip.HEADER_LENGTH.encode())


def _is_openais(document: dict[str, Any]) -> bool:
    kind = document.get("object")
    is_completion = kind in ("chat.completion", "chat.completion.chunk", "text_completion")
    return "choices" in document if is_completion else kind == "list" and "data" in document


def _is_file(element: bytes) -> bool:
    return element.startswith((b"{", b"[", b"\x93NUMPY"))


def _objects_in(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
