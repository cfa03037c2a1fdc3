"""Models as other servers' clients see them, asked through a method for each task.

What differs between models is read from their descriptions, so a hub model is like any other handler.
"""

import codecs
import contextlib
import importlib
import io
import math
import sys
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio.to_thread
from pydantic import FiniteFloat, ValidationError
from typing_extensions import TypedDict

from app.registry.model import Model
from app.service.concurrency import off_loop_if_large
from app.service.pieces import Choice, TextPiece, joined
from app.service.predictions import Predictions, checked, too_large_to_join
from workers import hub
from workers.description import Description, Json
from workers.errors import BadRequest, ServingError
from workers.formats import codec
from workers.formats.validation import validator_for
from workers.hub.generation import EVENTS
from workers.messages import Field, Headers, Reply, Request

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")

# Stock clients send these values unasked. They change nothing for a handler that has no such parameter.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "truncate": (True, False),
    "truncation_direction": ("right", "Right"),
    **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], (1,)),
    **dict.fromkeys(["top_k", "min_p"], (0,)),
}
# A long request is sent in parts, so that no answer passes max_response_size and other clients are served
# in between. At the default size, these allow vectors of 6,000 numbers.
_TEXTS_IN_A_PART = {hub.NPY: 256, codec.JSON: 32}
# These describe the client's own body and the reply that it wants, which are not the model's.
_NOT_PASSED_ON = {b"accept", b"content-type", b"content-length", b"content-encoding", b"transfer-encoding"}


class BadParameter(BadRequest):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name:.100}: {problem}")
        self.parameter = name[:100]


class Scored(TypedDict):
    index: int
    score: FiniteFloat


class Reported(NamedTuple):
    """What a handler reported in the headers of its replies."""

    tokens: int
    audio_s: float
    cut_headers: Headers  # They say whether an input or a reply was cut.
    size: int  # Of the replies, in bytes.


@dataclass
class TaskModel:
    """The version that answers one client's request, in however many parts that is sent."""

    model: Model
    name: str  # As the client knows it, which may be its name on the hub or that of one of its adapters.
    task: str
    description: Description
    _predictions: Predictions
    _caller: Request  # The client's id, headers and path.
    _version: str | None  # Set only if no split applies.

    @property
    def cutting_by_default(self) -> dict[str, bool]:
        """The parameter for a protocol that cuts a long text by default. The model's setting comes first."""
        return self._if_taken(truncate=self.description.truncates is not False)

    async def embed(
        self, texts: list[str], parameters: Json, normalize: bool | None = None
    ) -> "tuple[np.ndarray, Reported]":
        """A row of float32 for each text. If `normalize` is None, they are as the model gives them."""
        if "numpy" not in sys.modules:  # Importing it would hold the event loop for a tenth of a second.
            await anyio.to_thread.run_sync(importlib.import_module, "numpy")
        import numpy as np

        accept = hub.NPY if hub.NPY in (self.description.output or ()) else codec.JSON
        parameters, size = parameters | self._if_taken(normalize=normalize), _TEXTS_IN_A_PART[accept]
        dimensions = parameters.get("dimensions")
        if self.lacks("dimensions"):  # Its vectors may have that many as they are.
            parameters.pop("dimensions", None)
        parts, replies = [], []
        scales = bool(normalize) and "normalize" not in parameters
        for start in range(0, len(texts), size):
            part = texts[start : start + size]
            reply = await self._ask(self._body({"inputs": part, **parameters}), accept)
            parts.append(await off_loop_if_large(len(reply.body), self._vectors, reply, len(part), scales))
            replies.append(replace(reply, body=b""))
        if len({part.shape[1] for part in parts}) > 1:
            raise self._wrong_answer("vectors of one length")
        usage = _reported(*replies)._replace(size=sum(part.nbytes for part in parts))
        vectors = await off_loop_if_large(usage.size, np.concatenate, parts)
        if dimensions not in (None, vectors.shape[1]):
            raise BadParameter("dimensions", f"this model's vectors have {vectors.shape[1]}")
        return vectors, usage

    async def rerank(
        self, query: str, texts: list[str], parameters: Json, *, raw: bool = False
    ) -> tuple[list[Scored], Reported]:
        """The best comes first. The scores are from 0 to 1, unless `raw`."""
        parameters = parameters | self._if_taken(function_to_apply="none" if raw else "sigmoid")
        reply = await self._ask(self._body({"query": query, "documents": texts, **parameters}))
        expected = 'a score for each document, as numbers or as [{"index", "score"}]'
        found = self._json(reply.body, expected)
        if isinstance(found, list) and not any(isinstance(each, dict) for each in found):
            found = [{"index": index, "score": score} for index, score in enumerate(found)]
        scores = sorted(self.shaped(found, list[Scored], expected), key=lambda each: -each["score"])
        if sorted(each["index"] for each in scores) != list(range(len(texts))):
            raise self._wrong_answer(expected)
        if not raw and not all(0 <= each["score"] <= 1 for each in scores):
            for each in scores:
                # This is the sigmoid, in a form that cannot overflow.
                each["score"] = (1 + math.tanh(each["score"] / 2)) / 2
        return scores, _reported(reply)

    async def classify(
        self, inputs: list[list[str]], parameters: Json, *, raw: bool = False
    ) -> tuple[list[list[Json]], Reported]:
        """Every label's score for each of the inputs, which is a text or a pair of texts."""
        parameters = parameters | self._if_taken(top_k=len(self.description.labels) or None)
        if raw:
            if self.lacks("function_to_apply"):
                raise BadParameter("raw_scores", "this model's handler does not take `function_to_apply`")
            parameters["function_to_apply"] = "none"
        rows: dict[int, list[Json]] = {}
        replies, expected = [], "{label: score} for each of the inputs"
        for names in ["inputs"], ["inputs", "text_pair"]:  # A handler takes single texts or pairs, not both.
            if group := {index: texts for index, texts in enumerate(inputs) if len(texts) == len(names)}:
                columns = [each if len(each) > 1 else each[0] for each in zip(*group.values(), strict=True)]
                values = dict(zip(names, columns, strict=True)) | parameters
                replies.append(reply := await self._ask(self._body(values)))
                answer = await off_loop_if_large(len(reply.body), self._json, reply.body, expected)
                found = await off_loop_if_large(len(reply.body), self.labels_in, answer)
                if len(found) != len(group):
                    raise self._wrong_answer(expected)
                rows.update(zip(group, found, strict=True))
        return [rows[index] for index in range(len(inputs))], _reported(*replies)

    async def generate(self, values: Json) -> TextPiece:
        """The whole of one choice, and how it ended."""
        async with contextlib.aclosing(self.stream(values, whole=True)) as pieces:
            return joined([piece async for piece in pieces])

    async def stream(self, values: Json, *, whole: bool = False) -> AsyncGenerator[TextPiece, None]:
        """Pieces that say something, as they come, and then one for each choice that says how it ended.

        If the pieces are wanted only to make a `whole` reply, `max_response_size` applies to them together.
        """
        work = self._work(self._body(values | self._if_taken(stream=False) if whole else values), EVENTS)
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        choices, count, size = {0: Choice(0)}, values.get("n", 1), 0
        with _refusing_with_400():
            async with self._predictions.stream(self.model.pool, work, self._version) as replies:
                async for reply in replies:
                    if whole and (size := size + len(reply.body)) > self.model.spec.max_response_size:
                        raise too_large_to_join(self.model.spec.max_response_size)
                    text = decode(checked(reply).body, not reply.more)
                    for piece in await off_loop_if_large(len(text), self._pieces, reply, text, count):
                        if piece.index not in choices:
                            choices[piece.index] = Choice(piece.index)
                        try:
                            choices[piece.index].take(piece)
                        except ValueError:
                            raise self._wrong_answer("a name for each tool call") from None
                        if piece.says_something:
                            yield piece
        for index in sorted(choices):
            yield choices[index].ending()

    async def run(self, values: Json, file: bytes | None = None) -> tuple[Any, Reported]:
        """Any other task's JSON or text. Beside a file, the values go as `curl -F` would send them."""
        if file is None:
            fields = self._body(values)
        else:
            fields = [Field("data", file), *(Field(name, _as_text(each)) for name, each in values.items())]
        reply = await self._ask(fields)
        if _media_type(reply) == codec.JSON:
            answer = await off_loop_if_large(len(reply.body), self._json, reply.body, "JSON or text")
            return answer, _reported(reply)
        try:
            return reply.body.decode(), _reported(reply)
        except UnicodeDecodeError:
            raise self._wrong_answer("JSON or text") from None

    def shaped(self, answer: Any, shape: type[T], expected: str) -> T:
        """The answer as that type. If it is not, the error says that `expected` was wanted."""
        try:
            found: T = validator_for(shape).validate_python(answer)  # type: ignore[arg-type]
        except ValidationError:
            raise self._wrong_answer(expected) from None
        return found

    def labels_in(self, answer: Any) -> list[list[Json]]:
        """A list of {"label", "score"}, best first, for each input that a classifier has answered."""
        return [self._best_first(each) for each in ([answer] if labels_one_input(answer) else answer)]

    def _best_first(self, answer: Any) -> list[Json]:
        listed = answer if isinstance(answer, list) else [answer]
        if all(map(_is_label, listed)):
            answer = {each["label"]: each.get("score") for each in listed}
        scores = self.shaped(answer, dict[str, FiniteFloat], "{label: score}")
        best_first = sorted(scores, key=scores.__getitem__, reverse=True)
        return [{"label": label, "score": scores[label]} for label in best_first]

    def _body(self, values: Json) -> list[Field]:
        values = {
            name: each
            for name, each in values.items()
            if not (self.lacks(name) and each in _NEUTRAL.get(name, ()))
        }
        if "max_new_tokens" in values and self.lacks("max_new_tokens") and not self.lacks("max_tokens"):
            values["max_tokens"] = values.pop("max_new_tokens")  # The handler has OpenAI's name for it.
        if self.name in self.model.spec.adapters:
            values["adapter"] = self.name
        return [Field("body", codec.compact(values), codec.JSON)]

    def lacks(self, parameter: str) -> bool:
        """A handler that names no parameters may read any."""
        return bool(taken := self.description.parameters) and parameter not in taken

    def declares(self, parameter: str) -> bool:
        """Only such a handler is trusted with what would be lost on one that ignored it, such as tools."""
        return parameter in self.description.parameters

    def _if_taken(self, **values: Any) -> Json:
        """Those of our own parameters that the handler has."""
        return {name: each for name, each in values.items() if each is not None and self.declares(name)}

    def _work(self, fields: list[Field], accept: str) -> Request:
        headers = [header for header in self._caller.headers if header[0] not in _NOT_PASSED_ON]
        headers.append((b"accept", accept.encode()))
        if fields[0].content_type:
            headers.append((b"content-type", fields[0].content_type.encode()))
        envelope = "body" if self.model.spec.envelope else None  # Its handler expects bare values, not rows.
        return Request(self._caller.id, fields, headers, envelope, path=self._caller.path)

    async def _ask(self, fields: list[Field], accept: str = codec.JSON) -> Reply:
        with _refusing_with_400():
            reply = await self._predictions.whole(self.model.pool, self._work(fields, accept), self._version)
        return checked(reply)

    def _json(self, body: bytes, expected: str) -> Any:
        """The content type is not asked, since many handlers call `json.dumps` themselves."""
        try:
            return codec.loads_in_turns(body)
        except (ValueError, RecursionError):
            raise self._wrong_answer(expected) from None

    def _vectors(self, reply: Reply, count: int, normalize: bool) -> "np.ndarray":
        import numpy as np

        expected, body = "a vector of finite numbers for each of the inputs", reply.body
        try:
            found = np.load(io.BytesIO(body)) if _media_type(reply) == hub.NPY else self._json(body, expected)
            vectors = np.asarray(found, dtype="<f4")
        except (ValueError, TypeError, OverflowError, EOFError):
            raise self._wrong_answer(expected) from None
        if vectors.ndim != 2 or len(vectors) != count or not vectors.size or not np.isfinite(vectors).all():
            raise self._wrong_answer(expected)
        return (
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12) if normalize else vectors
        )

    def _pieces(self, reply: Reply, text: str, choices: int) -> list[TextPiece]:
        if (kind := _media_type(reply)) not in (codec.JSON, EVENTS):
            return [TextPiece(text=text)]
        expected = 'text, or with objects such as {"text": "..."}'
        documents = reply.body.splitlines() if kind == EVENTS else [reply.body]
        found = []
        for answer in (self._json(document, expected) for document in documents if document.strip()):
            for index, each in enumerate(answer if isinstance(answer, list) else [answer]):  # By choice.
                if each is not None:
                    found.append({"index": index} | (each if isinstance(each, dict) else {"text": each}))
        pieces = self.shaped(found, list[TextPiece], expected)
        if any(piece.index >= choices for piece in pieces):
            raise self._wrong_answer(f"{expected}, and no more choices than were asked for")
        return pieces

    def _wrong_answer(self, expected: str) -> ServingError:
        name = self.model.name
        return ServingError(f"Model {name} declares the task {self.task}, so it must answer with {expected}")


def labels_one_input(answer: Any) -> bool:
    """A classifier gives `{label: score}` or a list of labels for one input, and a list of those for more."""
    return not isinstance(answer, list) or any(map(_is_label, answer))


def _is_label(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("label"), str)


def _as_text(value: Any) -> bytes:
    return value.encode(errors="replace") if isinstance(value, str) else codec.compact(value)


def _media_type(reply: Reply) -> str:
    return reply.content_type.partition(";")[0].strip().lower()


@contextlib.contextmanager
def _refusing_with_400() -> Iterator[None]:
    """These APIs answer 400 to an input that does not fit. A PredictionException keeps its status."""
    try:
        yield
    except ServingError as error:
        if error.status == 422 and error.wire_type != ServingError.wire_type:
            raise BadRequest(error.message, headers=error.headers) from None
        raise


def _reported(*replies: Reply) -> Reported:
    tokens = sum(int(_number_in(reply, hub.TOKENS_HEADER)) for reply in replies)
    size = sum(len(reply.body) for reply in replies)
    return Reported(tokens, _number_in(replies[0], hub.SECONDS_HEADER), hub.cut_headers(replies), size)


def _number_in(reply: Reply, header: str) -> float:
    try:
        return min(max(0.0, float(dict(reply.headers).get(header.encode(), 0))), 2.0**53)
    except ValueError:
        return 0.0
