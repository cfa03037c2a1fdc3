"""The handler of hub models that generate text. Each request is a call of its own, and they share steps."""

import functools
from typing import Any, NamedTuple

import orjson
import transformers

from ts.context import Context
from ts.utils.util import PredictionException
from workers.hub.finish import end_tokens, report_finish
from workers.hub.generation import EVENTS
from workers.hub.generation.backends import choose_backend
from workers.hub.generation.decoding import Completion, Decoder, Limits
from workers.hub.generation.form import GenerateForm
from workers.hub.generation.prompts import Prompts
from workers.hub.generation.text import NewText
from workers.hub.inputs import as_object, parse
from workers.hub.loading import Loader, token_limit
from workers.hub.schemas import about
from workers.optimize import Optimizer


class _Asked(NamedTuple):
    completion: Completion
    stream: bool
    events: bool


class GenerationHandler:
    def initialize(self, context: Context) -> None:
        with Loader.of(context) as loader:
            self._two_halves = loader.pretrained(transformers.AutoConfig).is_encoder_decoder
            model = loader.model(
                transformers.AutoModelForSeq2SeqLM if self._two_halves else transformers.AutoModelForCausalLM
            )
            self._tokenizer = tokenizer = loader.pretrained(transformers.AutoTokenizer)
        self._max_new_tokens = loader.options.max_new_tokens
        requests = context.system_properties["batch_size"]
        limits = Limits(requests, token_limit(model, tokenizer), loader.options.cache_tokens)
        optimizer = Optimizer.of(context)
        optimizer.prepare_device()
        backend = choose_backend(model, tokenizer, limits, optimize=optimizer.level != "off")
        self._decoder = Decoder(backend, end_tokens(model.generation_config))
        max_tokens = min(limits.context_tokens, backend.cache_tokens)
        self._prompts = Prompts(
            model,
            tokenizer,
            max_tokens=max_tokens,
            max_new_tokens=self._max_new_tokens,
            limited_by="config.hub.cache_tokens" if max_tokens < limits.context_tokens else "",
        )
        self.about = about("text-generation") | {
            "example": self._example(),
            "max_input_tokens": max_tokens - 1,
            "dtype": str(model.dtype).removeprefix("torch."),
        }

    async def handle(self, rows: list[Any], context: Context) -> list[Any]:
        """There is one row, unless an envelope holds several."""
        if context.get_request_header(0, "describe") == "True":
            return [{name: self.about[name] for name in ("task", "example")}]
        if context.get_request_header(0, "explain") == "True":
            raise PredictionException("Hub models give no explanations", 501)
        asked = [await self._read(row, index, context) for index, row in enumerate(rows)]
        try:
            for each in asked:
                self._decoder.start(each.completion)
            return [await _answer(each, index, context) for index, each in enumerate(asked)]
        finally:
            for each in asked:
                each.completion.end()

    def _example(self) -> Any:
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": "Tell me a joke."}]}
        return {"prompt": "Once upon a time", "max_new_tokens": min(40, self._max_new_tokens)}

    async def _read(self, row: Any, index: int, context: Context) -> _Asked:
        form = parse(GenerateForm, as_object(row, "prompt"))
        # An envelope wraps only a whole text, and only a request without one has a body among its inputs.
        bare = isinstance(row, dict) and ("body" in row or "data" in row)
        events = bare and context.get_request_header(index, "accept") == EVENTS
        prompt = await self._prompts.read(form)
        follows = [] if self._two_halves or form.messages else prompt.tokens
        completion = Completion(
            prompt,
            NewText(self._tokenizer, follows, form.stop or ()),
            abandoned=functools.partial(context.client_disconnected, index),
        )
        return _Asked(completion, form.stream and bare, events)


async def _answer(asked: _Asked, index: int, context: Context) -> str | bytes:
    completion, text = asked.completion, ""
    context.set_response_content_type(index, EVENTS if asked.events else "text/plain; charset=utf-8")
    while True:
        text += await completion.read()
        if completion.ended:
            break
        pieces = {}
        if asked.stream and text:
            pieces[index], text = _event(text) if asked.events else text, ""
        if context.cl_socket is not None:
            context.cl_socket.send(pieces)  # With no piece, this only starts response_timeout again.
    report_finish(context, index, completion.finish_reason)
    if not asked.events:
        return text
    return _event(
        text,
        finish_reason=completion.finish_reason,
        stop_sequence=completion.text.stopped_at,
        prompt_tokens=len(completion.prompt.tokens),
        completion_tokens=completion.new_tokens,
    )


def _event(text: str, **more: Any) -> bytes:
    return orjson.dumps({"text": text, **more}, option=orjson.OPT_APPEND_NEWLINE)
