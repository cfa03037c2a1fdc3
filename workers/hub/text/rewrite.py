"""Summaries and translations, by models with an encoder and a decoder. transformers has no pipeline."""

import re
from typing import Any, NamedTuple

import transformers

from ts.context import Context
from workers.hub import FinishReason
from workers.hub.finish import finish_of, finish_of_all
from workers.hub.forms import Decoding, SummaryForm, TranslationForm
from workers.hub.inputs import as_object, parse, refusal, spread
from workers.hub.loading import Loader
from workers.hub.padding import may_share_a_batch, padded
from workers.hub.task import Task, in_groups, report_progress
from workers.hub.text.base import sent_a_list
from workers.hub.text.tokens import Tokens
from workers.optimize import Optimizer

MAX_REWRITES = 64  # Each is a whole generation.
MAX_TOGETHER = 16  # Texts that are decoded at once, each with its beams.


class _Rewrite(NamedTuple):
    form: SummaryForm
    tokens: Tokens
    settings: tuple[tuple[str, Any], ...]  # For `generate`. Requests with the same ones run together.
    as_list: bool


class Summarization(Task[_Rewrite, list[list[int]]]):
    form: Any = SummaryForm
    answer_key = "summary_text"

    def __init__(self, loader: Loader) -> None:
        Optimizer.of(loader.context).prepare_device()
        self._model = loader.model(transformers.AutoModelForSeq2SeqLM)
        self._tokenizer = loader.tokenizer(self._model)
        self._options = loader.options
        self._together = MAX_TOGETHER if may_share_a_batch(self._model, self._tokenizer) else 1
        # T5 keeps a prefix and settings here for each task that it learnt.
        self._presets: dict[str, dict[str, Any]] = (
            getattr(self._model.config, "task_specific_params", None) or {}
        )
        positions = getattr(self._model.config, "max_position_embeddings", None)
        self._most_new_tokens = min(loader.options.max_new_tokens, positions - 1 if positions else 2**31)

    def prepare(self, row: Any) -> _Rewrite:
        values = as_object(row, "inputs")
        nested = values.pop("generate_parameters", None)
        form = parse(self.form, spread(values, "generate_parameters", nested))
        if len(form.inputs) > MAX_REWRITES:
            raise refusal(f"inputs: at most {MAX_REWRITES} texts for this task")
        if (form.max_new_tokens or 0) > self._most_new_tokens:
            raise refusal(f"max_new_tokens can be at most {self._most_new_tokens} for this model")
        settings = self._preset(form) | form.model_dump(include=set(Decoding.model_fields), exclude_none=True)
        prefix = settings.pop("prefix", None) or ""
        # A length that is saved with the model counts the decoder's first token.
        saved = settings.pop("max_length", None) or self._model.generation_config.max_length
        default = saved - 1 if saved and saved > 20 else self._most_new_tokens
        default = self._model.generation_config.max_new_tokens or default
        settings.setdefault("max_new_tokens", min(default, self._most_new_tokens))

        texts = [prefix + text for text in form.inputs]
        tokens = Tokens.fitted(
            lambda truncate: self._tokenizer(texts, truncation=truncate, verbose=False),
            self._tokenizer.model_max_length,
            truncate=form.may_truncate(self._options),
        )
        return _Rewrite(form, tokens, tuple(sorted(settings.items())), sent_a_list(values))

    def run(self, inputs: list[_Rewrite], context: Context) -> list[list[list[int]]]:
        return in_groups(inputs, lambda each: each.settings, lambda group: self._generate(group, context))

    def answer(self, prepared: _Rewrite, output: list[list[int]]) -> Any:
        clean_up = prepared.form.clean_up_tokenization_spaces
        texts = self._tokenizer.batch_decode(
            output, skip_special_tokens=True, clean_up_tokenization_spaces=clean_up
        )
        answers = [
            {self.answer_key: text, "finish_reason": reason}
            for text, reason in zip(texts, self._finish_reasons(prepared, output), strict=True)
        ]
        return answers if prepared.as_list else answers[0]

    def about(self) -> dict[str, Any]:
        return {"max_input_tokens": self._tokenizer.model_max_length}

    def headers(self, prepared: _Rewrite) -> dict[str, str]:
        return prepared.tokens.headers()

    def finish_reason(self, prepared: _Rewrite, output: list[list[int]]) -> FinishReason:
        return finish_of_all(self._finish_reasons(prepared, output))

    def _finish_reasons(self, prepared: _Rewrite, output: list[list[int]]) -> list[FinishReason]:
        limit = dict(prepared.settings)["max_new_tokens"]
        return [finish_of(row, self._model.generation_config, limit) for row in output]

    def _preset(self, form: Any) -> dict[str, Any]:
        return self._presets.get("summarization", {})

    def _generate(self, group: list[_Rewrite], context: Context) -> list[list[list[int]]]:
        texts = [text["input_ids"] for each in group for text in each.tokens.texts]
        settings = dict(group[0].settings) | {"max_length": None, "num_return_sequences": 1}
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        found: dict[int, list[int]] = {}
        for start in range(0, len(texts), self._together):
            indices = by_length[start : start + self._together]
            batch = padded(self._model, self._tokenizer, [texts[index] for index in indices])
            found.update(zip(indices, self._model.generate(**batch, **settings).tolist(), strict=True))
            report_progress(context)
        in_order = (found[index] for index in range(len(texts)))
        return [[next(in_order) for _ in each.tokens.texts] for each in group]


class Translation(Summarization):
    form = TranslationForm
    answer_key = "translation_text"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._default_source: str | None = getattr(self._tokenizer, "src_lang", None)
        named = (re.fullmatch(r"translation_(\w+)_to_(\w+)", name) for name in self._presets)
        self._pairs = {(match[1], match[2]): self._presets[match[0]] for match in named if match}
        if not self._pairs:  # Marian's models know one pair.
            pair = (getattr(self._tokenizer, name, None) or "" for name in ("source_lang", "target_lang"))
            self._pairs = {(next(pair), next(pair)): {}}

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
        if saved.forced_bos_token_id is None and saved.decoder_start_token_id == saved.eos_token_id:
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
