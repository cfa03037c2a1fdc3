"""Summaries and translations, by models with an encoder and a decoder. transformers has no pipeline."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from typing_extensions import TypedDict

from relight import Request
from workers.description import Facts
from workers.hub import FinishReason
from workers.hub.forms import Decoding, SummaryForm, TranslationForm, like, listed
from workers.hub.generating import end_tokens, finish_of, may_share_a_batch, padded, report_finish
from workers.hub.loader import Loader
from workers.hub.seq2seq.fast import FastSeq2Seq
from workers.hub.task import HubHandler, add_up, in_groups, refusal
from workers.hub.text.encoders import Tokens, fit_texts

MAX_REWRITES = 64  # Each is a whole generation.
MAX_TOGETHER = 16  # Texts that are decoded at once, each with its beams.


class Summary(TypedDict):
    summary_text: str
    finish_reason: FinishReason


class Translated(TypedDict):
    translation_text: str
    finish_reason: FinishReason


class _Rewrite(NamedTuple):
    form: SummaryForm
    tokens: Tokens
    settings: tuple[tuple[str, Any], ...]  # For `generate`. Requests with the same ones run together.


class _Rewriter(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self._model = loader.model(transformers.AutoModelForSeq2SeqLM)
        self._tokenizer = loader.tokenizer(self._model)
        self._options = loader.options
        saved = self._model.generation_config
        saved.eos_token_id = end_tokens(self._model.config, saved, self._tokenizer) or None
        self._together = MAX_TOGETHER if may_share_a_batch(self._model, self._tokenizer) else 1
        # T5 keeps a prefix and settings here for each task that it learnt.
        self._presets: dict[str, dict[str, Any]] = (
            getattr(self._model.config, "task_specific_params", None) or {}
        )
        positions = getattr(self._model.config, "max_position_embeddings", None)
        self._most_new_tokens = min(loader.options.max_new_tokens, positions - 1 if positions else 2**31)
        self._fast = FastSeq2Seq(loader.optimizer, self._model)
        return Facts(max_input_tokens=self._tokenizer.model_max_length)

    def _tokenize(self, form: SummaryForm, request: Request, preset: dict[str, Any]) -> _Rewrite:
        if add_up(request, "texts", len(listed(form.inputs))) > MAX_REWRITES:
            raise refusal(f"inputs: at most {MAX_REWRITES} texts for this task")
        if (form.max_new_tokens or 0) > self._most_new_tokens:
            raise refusal(f"max_new_tokens can be at most {self._most_new_tokens} for this model")
        settings = preset | form.model_dump(include=set(Decoding.model_fields), exclude_none=True)
        prefix = settings.pop("prefix", None) or ""
        # A length that is saved with the model counts the decoder's first token.
        saved = settings.pop("max_length", None) or self._model.generation_config.max_length
        default = saved - 1 if saved and saved > 20 else self._most_new_tokens
        default = self._model.generation_config.max_new_tokens or default
        settings.setdefault("max_new_tokens", min(default, self._most_new_tokens))

        texts = [prefix + text for text in listed(form.inputs)]
        limit = self._tokenizer.model_max_length
        tokens = fit_texts(texts, self._tokenizer, limit, truncate=form.may_truncate(self._options))
        return _Rewrite(form, tokens, tuple(sorted(settings.items())))

    def _rewrite(self, batch: list[_Rewrite], requests: list[Request], key: str) -> list[Any]:
        """Each answer has its text under `key`."""
        progress = requests[0].report_progress
        outputs = in_groups(batch, lambda item: item.settings, lambda group: self._generate(group, progress))
        return [self._answer(*each, key) for each in zip(batch, requests, outputs, strict=True)]

    def _answer(self, item: _Rewrite, request: Request, rows: list[list[int]], key: str) -> Any:
        item.tokens.report(request)
        clean_up = item.form.clean_up_tokenization_spaces
        answers = []
        for row in rows:
            text = self._tokenizer.decode(
                row, skip_special_tokens=True, clean_up_tokenization_spaces=clean_up
            )
            reason = finish_of(row, self._model.generation_config, dict(item.settings)["max_new_tokens"])
            report_finish(request, reason)
            answers.append({key: text, "finish_reason": reason})
        return like(item.form.inputs, answers)

    @torch.inference_mode()
    def _generate(self, group: list[_Rewrite], progress: Callable[[], object]) -> list[list[list[int]]]:
        texts = [text["input_ids"].tolist() for each in group for text in each.tokens.texts]
        settings = dict(group[0].settings) | {"max_length": None, "num_return_sequences": 1}
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        found: dict[int, list[int]] = {}
        for start in range(0, len(texts), self._together):
            indices = by_length[start : start + self._together]
            batch = padded(self._model, self._tokenizer, [texts[index] for index in indices])
            rows = self._fast.run(operator.methodcaller("generate", **batch, **settings))
            found.update(zip(indices, rows.tolist(), strict=True))
            progress()
        in_order = (found[index] for index in range(len(texts)))
        return [[next(in_order) for _ in each.tokens.texts] for each in group]


class Summarization(_Rewriter):
    def prepare(self, form: SummaryForm, request: Request) -> _Rewrite:
        return self._tokenize(form, request, self._presets.get("summarization", {}))

    def predict(self, batch: list[_Rewrite], requests: list[Request]) -> list[Summary | list[Summary]]:
        return self._rewrite(batch, requests, "summary_text")


class Translation(_Rewriter):
    def build(self, loader: Loader) -> Facts:
        facts = super().build(loader)
        self._default_source: str | None = getattr(self._tokenizer, "src_lang", None)
        named = (re.fullmatch(r"translation_(\w+)_to_(\w+)", name) for name in self._presets)
        self._pairs = {(match[1], match[2]): self._presets[match[0]] for match in named if match}
        if not self._pairs:  # Marian's models know one pair.
            pair = (getattr(self._tokenizer, name, None) or "" for name in ("source_lang", "target_lang"))
            self._pairs = {(next(pair), next(pair)): {}}
        return facts

    def prepare(self, form: TranslationForm, request: Request) -> _Rewrite:
        return self._tokenize(form, request, self._preset(form))

    def predict(self, batch: list[_Rewrite], requests: list[Request]) -> list[Translated | list[Translated]]:
        return self._rewrite(batch, requests, "translation_text")

    def _preset(self, form: TranslationForm) -> dict[str, Any]:
        if self._default_source is not None:
            return self._between_any_languages(form)
        for (source, target), preset in self._pairs.items():
            if form.src_lang in (None, source) and form.tgt_lang in (None, target):
                return preset
        known = ", ".join(f"{source} to {target}" for source, target in self._pairs if source)
        raise refusal(f"src_lang, tgt_lang: this model translates {known or 'without being told languages'}")

    def _between_any_languages(self, form: TranslationForm) -> dict[str, Any]:
        """M2M100, NLLB and mBART mark the input with its language, and start the output with its own."""
        source = form.src_lang or self._default_source or ""
        self._language_token("src_lang", source)
        self._tokenizer.src_lang = source
        if form.tgt_lang is not None:
            return {"forced_bos_token_id": self._language_token("tgt_lang", form.tgt_lang)}
        saved = self._model.generation_config
        if saved.forced_bos_token_id is None and saved.decoder_start_token_id in listed(saved.eos_token_id):
            raise refusal("tgt_lang: this model knows many languages, so the request must name one")
        return {}

    def _language_token(self, field: str, language: str) -> int:
        tokenizer = self._tokenizer
        codes: dict[str, int] = getattr(tokenizer, "lang_code_to_id", None) or {
            code: tokenizer.convert_tokens_to_ids(code) for code in tokenizer.extra_special_tokens
        }
        if language not in codes:
            raise refusal(
                f"{field}: this model's languages are {', '.join(list(codes)[:5])} and others like them"
            )
        return codes[language]
