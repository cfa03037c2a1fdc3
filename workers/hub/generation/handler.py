"""The handler of hub models that generate text. Each request is a call of its own, and they share steps."""

from collections.abc import AsyncGenerator
from typing import Any

import transformers

from relight import Request
from workers.description import Facts
from workers.hub.finish import end_tokens, report_finish
from workers.hub.generation import EVENTS
from workers.hub.generation.backends import choose_backend
from workers.hub.generation.decoding import Completion, Decoder, Limits
from workers.hub.generation.form import GenerateForm
from workers.hub.generation.prompts import Prompts
from workers.hub.generation.text import NewText
from workers.hub.loading import Loader, token_limit
from workers.hub.task import HubHandler
from workers.optimize import Optimizer


class TextGeneration(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self._two_halves = loader.pretrained(transformers.AutoConfig).is_encoder_decoder
        model = loader.model(
            transformers.AutoModelForSeq2SeqLM if self._two_halves else transformers.AutoModelForCausalLM
        )
        self._tokenizer = tokenizer = loader.pretrained(transformers.AutoTokenizer)
        self._max_new_tokens = loader.options.max_new_tokens
        limits = Limits(loader.spec.batch_size, token_limit(model, tokenizer), loader.options.cache_tokens)
        optimizer = Optimizer.of(loader.context)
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
        dtype = str(model.dtype).removeprefix("torch.")
        return Facts(example=self._example(), max_input_tokens=max_tokens - 1, dtype=dtype)

    async def predict(self, form: GenerateForm, request: Request) -> str | AsyncGenerator[Any, None]:
        prompt = await self._prompts.read(form)
        follows = [] if self._two_halves or form.messages else prompt.tokens
        text = NewText(self._tokenizer, follows, form.stop or ())
        completion = Completion(prompt, text, abandoned=request.has_left)
        as_events = request.headers.get("accept") == EVENTS
        pieces = self._generate(completion, request, stream=form.stream, as_events=as_events)
        return pieces if form.stream or as_events else "".join([piece async for piece in pieces])

    async def _generate(
        self, completion: Completion, request: Request, *, stream: bool, as_events: bool
    ) -> AsyncGenerator[Any, None]:
        """Unless `stream`, the last piece is the only one."""
        self._decoder.start(completion)
        try:
            text = await completion.read()
            while not completion.ended:
                if stream and text:
                    yield {"text": text} if as_events else text
                    text = ""
                else:
                    request.report_progress()
                text += await completion.read()
        finally:
            completion.end()
        if completion.finish_reason:
            report_finish(request, completion.finish_reason)
        if as_events or text:
            yield _last_event(completion, text) if as_events else text

    def _example(self) -> Any:
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": "Tell me a joke."}]}
        return {"prompt": "Once upon a time", "max_new_tokens": min(40, self._max_new_tokens)}


def _last_event(completion: Completion, text: str) -> dict[str, Any]:
    return {
        "text": text,
        "finish_reason": completion.finish_reason,
        "stop_sequence": completion.text.stopped_at,
        "prompt_tokens": len(completion.prompt.tokens),
        "completion_tokens": completion.new_tokens,
    }
