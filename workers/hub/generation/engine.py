"""transformers' continuous batching engine.

We take its steps ourselves. Its own thread is no daemon, the watchdog cannot see it, and it stops for good
at the first error.
"""

import copy
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from workers import host
from workers.hub.generating import float_noise, shareable_tokens
from workers.hub.generation.decoding import Capacity, Step, current_device
from workers.hub.generation.graphs import READ_TOKENS, StepGraphs
from workers.hub.generation.sampling import GREEDY, Prompt, choose

_NO_END = -1
_TRIAL_TEXTS = ("The lighthouse keeper opened the door and", "One, two, three,")
_TRIAL_TOKENS = 4
# Any rule that remains in a generation_config after these is one that only `generate` can apply.
NO_RULES = {"do_sample": False, "repetition_penalty": 1.0, "num_beams": 1, "num_return_sequences": 1}


class _Sizes(NamedTuple):
    page_tokens: int  # A request holds whole pages. Flash attention needs 256.
    step_tokens: int  # A longer prompt is read over several steps, between which the others get tokens.
    least_cache_tokens: int  # Between these two, the cache is as long as the model's context.
    most_cache_tokens: int
    share_of_free_memory: float


_ON_CUDA = _Sizes(256, 1024, 65_536, 65_536, 0.5)
_ELSEWHERE = _Sizes(32, 256, 8192, 32_768, 0.25)
# Only whole pages are reused, so the next turn of a chat reads the rest of its last page again.
_ON_CPU = _ELSEWHERE._replace(page_tokens=4)


class Unsupported(Exception):
    """The engine would not give this model's own answers."""


class Engine:
    """Creating one raises, with whatever the library raises, if it cannot run the model."""

    gather_s = 0.0
    most_scored_tokens = math.inf  # A prompt is scored a step at a time.

    @torch.inference_mode()
    def __init__(self, model: Any, tokenizer: Any, limits: Capacity, *, attention: str, graphs: bool) -> None:
        if model.config.is_encoder_decoder:
            raise Unsupported("it has an encoder")
        if model.device.type == "mps" and torch.__version__ < "2.14":  # Its reads of the cache are very slow.
            raise Unsupported(f"on Apple's GPUs it needs torch 2.14, and this is {torch.__version__}")
        if limits.context_tokens > (most := shareable_tokens(model.config)):
            raise Unsupported(
                f"past {most} tokens it encodes positions by the longest sequence in a step; "
                "config.hub.context_tokens can keep requests within that"
            )
        self.model = model  # It may be replaced by anything that takes the same call.
        self._device = model.device
        self._ids = itertools.count()
        self._prompts: dict[str, Prompt] = {}
        trials = [Prompt(tokenizer(text)["input_ids"], _TRIAL_TOKENS, GREEDY) for text in _TRIAL_TEXTS]
        references = [_generate(model, prompt) for prompt in trials]

        config = _engine_config(model.device, limits, _token_bytes(references[0]), graphs)
        generation_config = copy.deepcopy(model.generation_config)
        vars(generation_config).update(NO_RULES)
        logging.getLogger("ContinuousBatchingLogger").setLevel(logging.WARNING)  # It prints its own sizing.
        if attention != model.config._attn_implementation:
            model.set_attn_implementation(attention)
        self._manager = model.init_continuous_batching(generation_config, config)
        # It would seed torch for every model in the process. Each request here has a generator of its own.
        self._manager.distributed_helper.set_tp_seed = lambda *_: None
        rules = self._manager.logit_processor
        if names := [type(rule).__name__ for rule in rules.logits_processor]:
            raise Unsupported(f"its generation_config.json asks for {', '.join(names)}")
        vocabulary = references[0].logits[0].shape[-1]
        self._scores = torch.empty(limits.requests, vocabulary, device=model.device)
        rules.logits_processor.append(_KeepScores(self._scores))
        rules.do_processing = True

        self._processor = self._manager.batch_processor = self._manager._get_batch_processor()
        del self._manager.model  # It would keep the weights of a model that has been replaced.
        cache = self._processor.cache
        self._match_prefix, cache.search_prefix_match = cache.search_prefix_match, self._reuse_prefix
        self._graphs = StepGraphs(self._processor, model) if graphs else None
        self.cache_tokens: int = self._processor.cache.max_single_request_tokens
        self.max_tokens = min(limits.context_tokens, self.cache_tokens)  # In one request.
        self.cache_bytes: int = self._processor.cache.cache_tensor.nbytes
        self._compare(trials, references)

    def add(self, prompt: Prompt) -> None:
        self._prompts[key := str(next(self._ids))] = prompt
        # We end it ourselves. If the engine did, it would not keep the pages of the last step for reuse,
        # and for a reply of one token those hold up to a whole step of the prompt.
        most = prompt.max_new_tokens + 1
        tokens = [token + prompt.offset for token in prompt.tokens] if prompt.offset else prompt.tokens
        self._manager.add_request(tokens, key, most, streaming=True, eos_token_id=_NO_END)

    def remove(self, prompt: Prompt) -> None:
        key = next(key for key, each in self._prompts.items() if each is prompt)
        del self._prompts[key]
        self._cancel(key)

    @torch.inference_mode()
    def step(self) -> Step:
        with current_device(self._device):
            if scheduled := self._processor.prepare_next_batch():
                self._forward()
                self._sample()
                self._processor.update_batch()
        outputs = self._manager.output_router.output_queue
        step = []
        while not outputs.empty():
            output = outputs.get()
            if output.error is not None:
                raise RuntimeError(output.error)
            prompt = self._prompts[output.request_id]
            prompt.generated.append(token := output.generated_tokens[-1] - prompt.offset)
            step.append((prompt, token))
            if len(prompt.generated) == prompt.max_new_tokens:
                self._cancel(output.request_id)
        if not scheduled:  # Trying again would spin for ever, and look like progress.
            raise RuntimeError(f"the engine scheduled none of its {len(self._prompts)} requests")
        return step

    @torch.inference_mode()
    def clear(self) -> None:
        for prompt in list(self._prompts.values()):
            self.remove(prompt)
        self._processor.reset()
        self._processor.cache.reset()  # A step that failed may have left pages half written.
        self._manager.output_router.output_queue.queue.clear()

    def run(self, prompts: list[Prompt]) -> None:
        """Generate for these prompts on an idle engine, and leave nothing of them in its cache."""
        try:
            for prompt in prompts:
                self.add(prompt)
            while any(len(prompt.generated) < prompt.max_new_tokens for prompt in prompts):
                self.step()
        finally:
            self.clear()

    def _cancel(self, key: str) -> None:
        self._manager.cancel_request(key)
        # After its cache has been full it admits nobody until a request finishes, which this one never will.
        self._processor.scheduler.block_new_requests = False

    def _reuse_prefix(self, key: str, tokens: list[int]) -> int:
        """How many tokens are taken from the cache. It keeps no scores, so a scored prompt is read whole."""
        prompt = self._prompts[key]
        if prompt.scores_prompt and not prompt.generated:
            return 0
        found: int = self._match_prefix(key, tokens)
        if not prompt.generated:  # A request that had to give up its pages is read again later.
            prompt.cached_tokens = found
        return found

    def _forward(self) -> None:
        scored = list(self._scored_spans())
        if self._graphs:
            self._graphs.choose(allowed=not scored)
        model = (
            _ScoringRows(self.model, [row for *_, rows in scored for row in rows]) if scored else self.model
        )
        if self._device.type == "cuda":  # The library writes the inputs on one stream, and runs on another.
            self._processor.inputs_and_outputs.compute_stream.wait_stream(torch.cuda.current_stream())
        self._processor._generation_step(model)
        if scored:
            shares = model.scores.split([len(rows) for *_, rows in scored])
            for (prompt, start, _), scores in zip(scored, shares, strict=True):
                prompt.score_prompt(start, scores)

    def _scored_spans(self) -> Iterator[tuple[Prompt, int, range]]:
        """Each prompt that this step scores a part of, with that part's position and its rows in the step."""
        end = 0
        for each in self._processor.inputs_and_outputs.requests_in_batch:
            prompt, rows = self._prompts[each.state.request_id], range(end, end := end + each.query_length)
            if prompt.scores_prompt and not prompt.generated:
                yield prompt, each.state.position_offset - len(rows), rows

    def _sample(self) -> None:
        """Replace the engine's greedy tokens. This is outside its CUDA graph, so greedy steps pay nothing."""
        batch = self._processor.inputs_and_outputs
        due = [self._prompts[each.state.request_id] for each in batch.requests_in_batch if each.has_new_token]
        if not all(prompt.takes_likeliest for prompt in due):
            batch.output_ids[0, : len(due)] = choose(self._scores[: len(due)], due)
        if any(offsets := [prompt.offset for prompt in due]):
            batch.output_ids[0, : len(due)] += batch.output_ids.new_tensor(offsets)

    def _compare(self, trials: list[Prompt], references: list[Any]) -> None:
        """Some models run on the engine without an error, and ignore its masks or positions."""
        self.run(trials)
        noise = float_noise(self.model)
        for prompt, reference in zip(trials, references, strict=True):
            for token, (scores,) in zip(prompt.generated, reference.logits, strict=True):
                if scores.max() - scores[token] > noise * scores.abs().max():
                    raise Unsupported("its tokens on the engine are not those of generate")
                if token != scores.argmax():  # After a near tie, the texts may part.
                    break


class _KeepScores(NamedTuple):
    """A logits processor that only copies. A graph's own tensors are out of reach once it is captured."""

    kept: torch.Tensor

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.kept[: len(scores)] = scores
        return scores


class _ScoringRows:
    """A model that also keeps its scores at some rows. The engine asks only for those of each last token."""

    def __init__(self, model: Any, rows: list[int]) -> None:
        self._model, self._rows = model, rows

    def __call__(self, **batch: Any) -> Any:
        last = batch.get("logits_to_keep")
        if last is None:  # Such a model scores every row.
            output = self._model(**batch)
            self.scores = output.logits[0, self._rows]
            return output
        output = self._model(**batch | {"logits_to_keep": torch.cat([last, last.new_tensor(self._rows)])})
        output.logits, self.scores = output.logits[:, : len(last)], output.logits[0, len(last) :]
        return output


def _engine_config(device: torch.device, limits: Capacity, token_bytes: float, graphs: bool) -> Any:
    on_cuda = device.type == "cuda"
    sizes = {"cuda": _ON_CUDA, "cpu": _ON_CPU}.get(device.type, _ELSEWHERE)
    free_bytes = torch.cuda.mem_get_info(device)[0] if on_cuda else host.available_memory()
    cache_tokens = limits.cache_tokens or min(
        max(limits.context_tokens, sizes.least_cache_tokens),
        sizes.most_cache_tokens,
        int(free_bytes * sizes.share_of_free_memory / token_bytes),
    )
    return transformers.ContinuousBatchingConfig(
        page_size=sizes.page_tokens,
        num_blocks=-(-cache_tokens // sizes.page_tokens),
        max_batch_tokens=max(sizes.step_tokens, limits.requests),
        max_requests_per_batch=limits.requests,
        use_cuda_graph=(False, graphs),  # Steps that read a prompt have too many shapes.
        kv_padding_interval_size=READ_TOKENS[0],
        auto_switch_to_flash=False,  # It would fetch kernels from the hub.
        use_async_batching=False,  # Each token must be sampled before the next step is prepared.
        drop_unsupported_processors=False,
    )


def _generate(model: Any, prompt: Prompt) -> Any:
    tokens = torch.tensor([prompt.tokens], device=model.device)
    config = transformers.GenerationConfig(
        **NO_RULES,
        max_new_tokens=prompt.max_new_tokens,
        eos_token_id=[],
        pad_token_id=0,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), generation_config=config)


def _token_bytes(reference: Any) -> float:
    """How much of the cache one token takes."""
    layers = getattr(reference.cache, "layers", ())
    if not layers or any(getattr(layer, "keys", None) is None for layer in layers):
        raise Unsupported("not all of its layers use attention")
    return float(sum((layer.keys.nbytes + layer.values.nbytes) / layer.keys.shape[-2] for layer in layers))
