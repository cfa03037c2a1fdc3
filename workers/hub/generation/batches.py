"""For a model that the engine cannot run: `generate` on one batch after another."""

import contextvars
import queue
import threading
from dataclasses import replace
from typing import Any

import torch
import transformers

from workers.hub.generating import may_share_a_batch, padded, shareable_tokens
from workers.hub.generation.decoding import Capacity, Step, current_device
from workers.hub.generation.sampling import Prompt, choose
from workers.logs import log

CACHE_TOKENS = 32_768
MAX_SCORES = 2**28  # A prompt is scored in one pass, which has a score for each token in each place.

_Steps = queue.SimpleQueue[Step | Exception | None]  # None ends a batch.
_last_pass = threading.local()  # The thread of a batch that was given up may still be running.


def _keep_scores(model: Any, inputs: Any, output: Any) -> None:
    """`generate` shows a processor the scores only after its own rules, and logprobs come before them."""
    _last_pass.scores = output.logits[:, -1]


class Batches:
    """Requests join only between batches. `generate` keeps control, so it runs in a thread of its own."""

    gather_s = 0.005

    def __init__(self, model: Any, tokenizer: Any, limits: Capacity) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._most_length = min(limits.context_tokens, shareable_tokens(model.config))  # Of a shared batch.
        self.cache_tokens = limits.cache_tokens or CACHE_TOKENS
        self.most_scored_tokens: float = MAX_SCORES // model.config.get_text_config(decoder=True).vocab_size
        self._waiting: list[Prompt] = []
        self._wanted: set[Prompt] = set()  # The thread reads it.
        self._steps: _Steps | None = None
        self._most_prompts = limits.requests
        if not may_share_a_batch(model, tokenizer):
            self._most_prompts = 1
            log.info("Generating one request at a time, since others in a batch could change its text")
        model.register_forward_hook(_keep_scores)

    def add(self, prompt: Prompt) -> None:
        self._waiting.append(prompt)
        self._wanted.add(prompt)

    def remove(self, prompt: Prompt) -> None:
        self._wanted.discard(prompt)
        if prompt in self._waiting:
            self._waiting.remove(prompt)

    def step(self) -> Step:
        if self._steps is None:
            self._steps = queue.SimpleQueue()
            arguments = (self._run, self._next_batch(), self._steps, torch.get_num_threads())
            context = contextvars.copy_context()  # It says whether kernels may be fetched.
            threading.Thread(target=context.run, args=arguments, name="generate", daemon=True).start()
        step = self._steps.get()
        if isinstance(step, Exception):
            raise step
        if step is None:
            self._steps = None
        return [(prompt, token) for prompt, token in step or () if prompt in self._wanted]

    def clear(self) -> None:
        self._waiting.clear()
        self._wanted.clear()
        self._steps = None

    def _next_batch(self) -> list[Prompt]:
        """A batch runs its longest prompt for its most steps, which must fit the model and the cache."""
        batch = self._waiting[:1]
        for prompt in self._waiting[1 : self._most_prompts]:
            joined = [*batch, prompt]
            length = max(len(each.tokens) for each in joined) + max(each.max_new_tokens for each in joined)
            if length <= self._most_length and length * len(joined) <= self.cache_tokens:
                batch = joined
        self._waiting = [prompt for prompt in self._waiting if prompt not in batch]
        return batch

    def _run(self, batch: list[Prompt], steps: _Steps, threads: int) -> None:
        try:
            torch.set_num_threads(threads)
            with torch.inference_mode(), current_device(self._model.device):
                self._generate(batch, steps)
            steps.put(None)
        except Exception as error:
            steps.put(error)

    def _generate(self, batch: list[Prompt], steps: _Steps) -> None:
        has_encoder = self._model.config.is_encoder_decoder
        start = [self._model.generation_config.decoder_start_token_id or 0]
        continued = [replace(each, tokens=start) for each in batch] if has_encoder else batch
        for prompt in batch:
            if prompt.scores_prompt:
                tokens = torch.tensor([prompt.tokens], device=self._model.device)
                prompt.score_prompt(0, self._model(tokens, attention_mask=torch.ones_like(tokens)).logits[0])
                steps.put([])  # Each pass has its own time limit.

        def sample(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            chosen = choose(scores, continued, getattr(_last_pass, "scores", None))
            return scores.scatter(1, chosen.unsqueeze(1), torch.inf)

        def after_step(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            chosen = tokens[:, -1].tolist()
            for prompt, token in zip(batch, chosen, strict=True):
                prompt.generated.append(token)
            steps.put(list(zip(batch, chosen, strict=True)))
            return torch.tensor([prompt not in self._wanted for prompt in batch], device=tokens.device)

        self._model.generate(
            **padded(self._model, self._tokenizer, [prompt.tokens for prompt in batch]),
            max_new_tokens=max(prompt.max_new_tokens for prompt in batch),
            do_sample=False,  # It takes the token that `sample` has chosen.
            repetition_penalty=1.0,
            forced_eos_token_id=None,  # A text that the limit ended would look finished.
            num_beams=1,  # Beams take back what they have said, so they cannot stream.
            num_return_sequences=1,
            logits_processor=transformers.LogitsProcessorList([sample]),
            stopping_criteria=transformers.StoppingCriteriaList([after_step]),
        )
