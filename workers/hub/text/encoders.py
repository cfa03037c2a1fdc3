"""Turn texts into tokens, and tokens into a row of output for each text."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from relight import Request
from ts._optimize.text import SAMPLE_TEXTS, text_model
from workers.description import Facts
from workers.hub import TOKENS_HEADER, TRUNCATED_HEADER
from workers.hub.forms import MAX_TEXTS, Truncation
from workers.hub.loader import Loader
from workers.hub.task import add_to_header, add_up, in_groups, refusal, too_long
from workers.hub.text.lengths import Count, Input, counter, shorten, shortener

F = TypeVar("F")

Step = Callable[..., torch.Tensor]  # From a model, a padded batch and any constants, to a row for each text.

MAX_WINDOW_TOKENS = 512
PROGRESS_TOKENS = 65_536  # A batch with more than this reports its progress as it goes.
MAX_REPEATED_TOKENS = 2**21  # Of the texts that a request pairs with several others, counted in every pair.
_SLICE_CHARS = 16_384  # Of a request's texts, tokenized at once.
_FLAGS = ("attention_mask", "token_type_ids")  # The inputs whose values fit in a byte.


class Tokens(NamedTuple):
    texts: list[dict[str, Any]]  # The model's inputs for each text, such as an array of its input_ids.
    lengths: list[int]
    constants: tuple[tuple[str, Any], ...] = ()  # The model's arguments that are the same for every text.
    truncated: bool = False  # Whether any text was cut.

    @staticmethod
    def of(features: Mapping[str, Any]) -> "Tokens":
        """From a tokenizer's output for a list of texts."""
        columns = {
            name: [np.array(row, np.int8 if name in _FLAGS else np.int32) for row in value]
            for name, value in features.items()
            if isinstance(value, list)
        }
        texts = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        constants = tuple((name, value) for name, value in features.items() if name not in columns)
        return Tokens(texts, list(map(len, columns["input_ids"])), constants)

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def counted_in(self, request: Request) -> "Tokens":
        """Refuse a request whose instances are too much together. They may all share one long text."""
        rows, tokens = add_up(request, "rows", len(self.texts)), add_up(request, "tokens", self.total)
        if rows > MAX_TEXTS:
            raise refusal(f"A request may have at most {MAX_TEXTS} texts, pairs or windows in all")
        if rows > len(self.texts) and tokens > MAX_REPEATED_TOKENS:
            raise refusal(f"A request's instances may have at most {MAX_REPEATED_TOKENS} tokens in all")
        return self

    def report(self, request: Request) -> None:
        """Say in the reply's headers how much was read."""
        add_to_header(request, TOKENS_HEADER, self.total)
        if self.truncated:
            request.reply_headers[TRUNCATED_HEADER] = "true"

    def within(self, limit: int) -> "Tokens":
        """Refuse texts that the model cannot take."""
        if (longest := max(self.lengths)) > limit:
            raise too_long("A text", longest, limit)
        if not all(self.lengths):
            raise refusal("A text has no tokens for this model")
        return self


def fit_texts(
    texts: Sequence[Input],
    tokenizer: Any,
    limit: int,
    *,
    truncate: bool,
    tokenize: Callable[..., Mapping[str, Any]] | None = None,
    prompt: str | None = None,
) -> Tokens:
    """A request's tokens. A text with over `limit` is truncated as the tokenizer does it, or is refused.

    `tokenize(texts, truncation=...)` may stand in for the tokenizer's own call, and put `prompt` first.
    """
    tokenize = tokenize or functools.partial(tokenizer, verbose=False)
    shortened = shortener(counter(tokenizer), limit, tokenizer.truncation_side, prompt)
    rows: list[dict[str, Any]] = []
    truncated = False
    sizes = (len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts)
    for some in _slices(sizes, _SLICE_CHARS):
        parts = list(map(shortened, texts[some]))
        whole = Tokens.of(tokenize(parts, truncation=False))
        for text, part, row, length in zip(texts[some], parts, whole.texts, whole.lengths, strict=True):
            if length > limit or part != text:
                if not truncate:
                    raise too_long("A text", length if part == text else None, limit)
                row, truncated = _truncated(tokenize, part), True
            rows.append(row)
    return Tokens(rows, [len(row["input_ids"]) for row in rows], whole.constants, truncated).within(limit)


def _truncated(tokenize: Callable[..., Mapping[str, Any]], text: Input) -> dict[str, Any]:
    """One at a time, since the tokenizer keeps all that it cuts off, and of a pair many times over."""
    try:
        return Tokens.of(tokenize([text], truncation=True)).texts[0]
    except Exception as error:  # tokenizers has no class for its errors.
        if "Truncation error" not in str(error):
            raise
        raise refusal("This model truncates only one text of a pair, and the other is too long") from None


class Tokenized(NamedTuple, Generic[F]):
    """One request, as `prepare` returns it."""

    form: F
    tokens: Tokens


class Encoder(abc.ABC):
    model: Any
    tokenizer: Any
    count: Count
    max_tokens: int
    prompt_names: Sequence[str] = ()
    forward: Callable[..., torch.Tensor]  # From `Tokens.texts` and its constants, to float32 on the CPU.

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[Input], form: Truncation, prompt_name: str | None = None) -> Tokens:
        """Raises a refusal for a text that the model cannot take."""

    def facts(self, **more: Any) -> Facts:
        dtype = str(next(self.model.parameters()).dtype).removeprefix("torch.")
        return Facts(max_input_tokens=self.max_tokens, dtype=dtype, **more)

    def check_repeats(self, texts: list[str], times: int, product: str) -> None:
        """Refuse texts that would each be in so many pairs. `product` names that for the client."""
        limit = self.max_tokens
        if len(texts) * limit * times > MAX_REPEATED_TOKENS:
            tokens = sum(min(self.count(shorten(self.count, text, limit)), limit) for text in texts)
            if tokens * times > MAX_REPEATED_TOKENS:
                raise refusal(f"{product} may be at most {MAX_REPEATED_TOKENS}")

    def run(self, batch: Sequence[Any], requests: list[Request]) -> list[np.ndarray]:
        """Each item has `tokens`, and its output has a row for each of those texts."""
        for item, request in zip(batch, requests, strict=True):
            item.tokens.report(request)
        return in_groups(
            [item.tokens for item in batch],
            lambda tokens: tokens.constants,
            lambda group: self._run_together(group, requests[0].report_progress),
        )

    @torch.inference_mode()
    def _run_together(self, group: list[Tokens], progress: Callable[[], object]) -> list[np.ndarray]:
        """The texts of all requests go to `forward` together, which sorts them into passes by length."""
        texts = [text for tokens in group for text in tokens.texts]
        lengths = [length for tokens in group for length in tokens.lengths]
        rows = self._rows(texts, lengths, dict(group[0].constants), progress)
        bounds = itertools.accumulate((len(tokens.texts) for tokens in group), initial=0)
        return [rows[start:end] for start, end in itertools.pairwise(bounds)]

    def _rows(
        self, texts: list[Any], lengths: list[int], constants: dict[str, Any], progress: Callable[[], object]
    ) -> Any:
        outputs: list[np.ndarray] = []
        for some in _slices(lengths, PROGRESS_TOKENS):
            if outputs:
                progress()
            outputs.append(self.forward(texts[some], **constants).numpy())
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)


class OptimizedEncoder(Encoder):
    """The optimizer pads the texts into passes, and runs them by the fastest path that it has checked."""

    def __init__(
        self,
        loader: Loader,
        model: Any,
        tokenizer: Any,
        step: Step,
        *,
        pairs: bool = False,
        vectors: bool = False,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.count = counter(tokenizer)
        self._options = loader.options
        self._cut_side: str = tokenizer.truncation_side

        texts: Sequence[Input] = [(SAMPLE_TEXTS[0], each) for each in SAMPLE_TEXTS] if pairs else SAMPLE_TEXTS
        samples = self.tokenize(texts, Truncation(truncate=True))
        self.forward = text_model(
            loader.optimizer,
            model,
            step,
            pad={"input_ids": tokenizer.pad_token_id},
            left=tokenizer.padding_side == "left",
            max_tokens=self.max_tokens,
            samples=samples.texts,
            constants=dict(samples.constants),
            vectors=vectors,
        )

    def tokenize(self, texts: Sequence[Input], form: Truncation, prompt_name: str | None = None) -> Tokens:
        self.tokenizer.truncation_side = form.truncation_direction or self._cut_side
        prompt = self.prompt(prompt_name)
        return fit_texts(
            texts,
            self.tokenizer,
            self.max_tokens,
            truncate=form.may_truncate(self._options),
            tokenize=functools.partial(self.features, prompt=prompt),
            prompt=prompt,
        )

    def prompt(self, name: str | None) -> str | None:
        return None

    def features(self, texts: list[Input], truncation: bool, prompt: str | None) -> Any:
        return self.tokenizer(texts, truncation=truncation, return_attention_mask=True, verbose=False)


class PlainEncoder(OptimizedEncoder):
    """A model of transformers, which `kind` loads."""

    def __init__(self, loader: Loader, kind: Any, step: Step, *, vectors: bool = False) -> None:
        model = _without_cache(loader.model(kind))
        tokenizer = loader.tokenizer(model)
        self.max_tokens = tokenizer.model_max_length
        super().__init__(loader, model, tokenizer, step, vectors=vectors)
        if model.config.is_encoder_decoder:
            self.forward = functools.partial(_by_count_of, model.config.eos_token_id, self.forward)


class TokenEncoder(OptimizedEncoder):
    """A model of transformers with an output for each token. A request's rows come as a list."""

    def __init__(self, loader: Loader, kind: Any, step: Step) -> None:
        model = _without_cache(loader.model(kind))
        tokenizer = loader.tokenizer(model)
        if not tokenizer.is_fast:
            raise ValueError("this task needs a tokenizer that says where each token stands in the text")
        tokenizer.padding_side = "right"  # A text's outputs then start at the first position.
        self.max_tokens = tokenizer.model_max_length = min(tokenizer.model_max_length, MAX_WINDOW_TOKENS)
        super().__init__(loader, model, tokenizer, functools.partial(_whole_window, step, self.max_tokens))

    def _rows(
        self, texts: list[Any], lengths: list[int], constants: dict[str, Any], progress: Callable[[], object]
    ) -> Any:
        """`forward` pads each row to a whole window, so it gets few at a time and the padding is dropped."""
        rows: list[np.ndarray] = []
        for some in _slices([self.max_tokens] * len(texts), PROGRESS_TOKENS):
            if rows:
                progress()
            is_token = np.arange(self.max_tokens) < np.array(lengths[some])[:, None]
            outputs = self.forward(texts[some], **constants).numpy()[is_token]
            rows += np.split(outputs, np.cumsum(lengths[some])[:-1])
        return rows


def _whole_window(step: Step, width: int, model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    logits = step(model, batch) * batch["attention_mask"].unsqueeze(2)
    return torch.nn.functional.pad(logits, (0, 0, 0, width - logits.shape[1]))


def _slices(sizes: Iterable[int], enough: int) -> Iterator[slice]:
    """Each ends once its sizes add up to `enough`."""
    start = total = 0
    for end, size in enumerate(sizes):
        if total >= enough:
            yield slice(start, end)
            start, total = end, 0
        total += size
    yield slice(start, None)


def _without_cache(model: Any) -> Any:
    """A decoder would keep its keys and values for a next token, and a pass that does cannot be recorded."""
    for config in model.config, model.config.get_text_config():
        config.use_cache = False
    return model


def _by_count_of(end: int, forward: Callable[..., torch.Tensor], texts: list[dict[str, Any]]) -> torch.Tensor:
    """BART's and T5's classifiers need as many end tokens in every row, and a text can spell one."""
    rows = in_groups(texts, lambda text: (text["input_ids"] == end).sum(), lambda group: list(forward(group)))
    return torch.stack(rows)


def logits_of(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    logits: torch.Tensor = model(**batch).logits
    return logits
