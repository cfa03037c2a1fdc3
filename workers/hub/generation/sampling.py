"""Choose the next token of many sequences at once, each by its own settings and its own seed.

transformers samples a whole batch from one random stream, so there a seeded request's text would depend on
its neighbours. Here a draw depends only on the request's seed and the token's position.
"""

import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import torch

from workers.hub.generation.forms import GenerateForm

_GREEDY_BELOW = 1e-3  # Dividing by a smaller temperature overflows, for the same result.
_LIBRARY_TOP_K = 50
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for minus infinity, which JSON lacks.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy."""

    temperature: float = 1.0
    top_k: int = 1  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    repetition_penalty: float = 1.0  # As in transformers, it applies to the prompt's tokens too.
    frequency_penalty: float = 0.0  # As at OpenAI, these two apply only to new tokens.
    presence_penalty: float = 0.0
    top_h: float = 0.0  # These three come only from the model's own settings, and 0 turns each off.
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    @classmethod
    def of(cls, form: GenerateForm, config: Any) -> Self:
        """The request's settings over those of the model's `generation_config`."""

        def setting(name: str, default: Any) -> Any:
            values = (getattr(form, name, None), getattr(config, name, None), default)
            return next(value for value in values if value is not None)

        greedy = cls(
            repetition_penalty=setting("repetition_penalty", 1.0),
            frequency_penalty=form.frequency_penalty or 0.0,
            presence_penalty=form.presence_penalty or 0.0,
        )
        asked = form.temperature, form.top_k, form.top_p, form.min_p, form.typical_p
        implied = any(value is not None for value in asked)
        samples = (implied or config.do_sample) if form.do_sample is None else form.do_sample
        if not samples or setting("temperature", 1.0) < _GREEDY_BELOW:
            return greedy
        return replace(
            greedy,
            temperature=setting("temperature", 1.0),
            top_k=setting("top_k", _LIBRARY_TOP_K),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            typical_p=setting("typical_p", 1.0),
            seed=secrets.randbits(64) if form.seed is None else form.seed,
            top_h=setting("top_h", 0.0),
            epsilon_cutoff=setting("epsilon_cutoff", 0.0),
            eta_cutoff=setting("eta_cutoff", 0.0),
        )


GREEDY = Sampling()


class Constraint(Protocol):
    """Where one reply stands in its grammar."""

    error: str  # Why the reply cannot be kept valid. After an error, only an end token is allowed.

    def mask(self, scores: torch.Tensor) -> None:
        """Rule out each token that cannot come next."""

    def add(self, token: int) -> None: ...


class Logprob(NamedTuple):
    """The model's own odds for a token, before any penalty, bias, temperature or grammar."""

    token: int
    value: float
    top: list[tuple[int, float]]  # The likeliest tokens in its place.


@dataclass(eq=False)
class Prompt:
    """What a backend needs to know of a request, and what it has found so far."""

    tokens: list[int]
    max_new_tokens: int
    sampling: Sampling
    bias: dict[int, float] | None = None
    constraint: Constraint | None = None
    alternatives: int | None = None  # The length of a `Logprob.top`. None if no logprobs are wanted.
    scores_prompt: bool = False  # Whether the prompt's own tokens get logprobs too.
    offset: int = 0  # The engine adds it to each token's id, which chooses an adapter: see adapters.py.

    # The backend adds to these, and may run ahead.
    generated: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # From the second token on.
    cached_tokens: int = 0

    @property
    def takes_likeliest(self) -> bool:
        """Whether the likeliest token is all that it needs of a step."""
        return self.sampling == GREEDY and not (self.bias or self.constraint) and self.alternatives is None

    def score_prompt(self, start: int, scores: torch.Tensor) -> None:
        """Take the model's scores at the prompt's positions from `start`. A position may come twice."""
        done, end = len(self.prompt_logprobs), min(start + len(scores), len(self.tokens) - 1)
        for at in range(done, end, _ROWS_AT_ONCE):
            following = self.tokens[at + 1 : min(at + _ROWS_AT_ONCE, end) + 1]
            odds = scores[at - start :][: len(following)].float().log_softmax(dim=1)
            self.prompt_logprobs += _logprobs(odds, following, self.alternatives or 0)


def choose(scores: torch.Tensor, prompts: Sequence[Prompt], own: torch.Tensor | None = None) -> torch.Tensor:
    """A token for each row of `scores`, which is changed in place. Call it once for each new token.

    `own` has the model's own scores, if the rules of its `generation_config` have been applied to `scores`.
    """
    odds = {
        row: (scores if own is None else own)[row : row + 1].float().log_softmax(dim=1)
        for row, prompt in enumerate(prompts)
        if prompt.alternatives is not None
    }
    for row, prompt in enumerate(prompts):
        _penalise(scores[row], prompt)
        if prompt.bias:
            scores[row, list(prompt.bias)] += scores.new_tensor(list(prompt.bias.values()))
        if prompt.constraint:
            prompt.constraint.mask(scores[row])
    tokens = scores.argmax(dim=1)
    if rows := [row for row, prompt in enumerate(prompts) if prompt.sampling.top_k != 1]:
        tokens[rows] = _sample(scores[rows], [prompts[row] for row in rows])
    for row, (prompt, token) in enumerate(zip(prompts, tokens.tolist(), strict=True)):
        if prompt.constraint:
            prompt.constraint.add(token)
        if prompt.alternatives is not None:
            prompt.logprobs += _logprobs(odds[row], [token], prompt.alternatives)
    return tokens


def _logprobs(odds: torch.Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    chosen = odds[range(len(tokens)), tokens].clamp(min=_IMPOSSIBLE).tolist()
    best, top = odds.topk(min(alternatives, odds.shape[1]))
    rows = zip(top.tolist(), best.clamp(min=_IMPOSSIBLE).tolist(), strict=True)
    return list(map(Logprob, tokens, chosen, (list(zip(*row, strict=True)) for row in rows)))


def _penalise(scores: torch.Tensor, prompt: Prompt) -> None:
    sampling = prompt.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list({*prompt.tokens, *prompt.generated}), device=scores.device)
        found = scores[seen]
        scores[seen] = torch.where(found < 0, found * penalty, found / penalty)
    if prompt.generated and (sampling.frequency_penalty or sampling.presence_penalty):
        seen, counts = torch.unique(torch.tensor(prompt.generated), return_counts=True)
        costs = counts * sampling.frequency_penalty + sampling.presence_penalty
        scores[seen.to(scores.device)] -= costs.to(scores)


def _sample(scores: torch.Tensor, prompts: list[Prompt]) -> torch.Tensor:
    vocabulary = scores.shape[1]
    widths = [min(prompt.sampling.top_k or vocabulary, vocabulary) for prompt in prompts]
    settings = [
        (width, prompt.sampling.temperature, prompt.sampling.top_p, prompt.sampling.min_p, _chance(prompt))
        for width, prompt in zip(widths, prompts, strict=True)
    ]
    top_k, temperature, top_p, min_p, chance = torch.tensor(settings, device=scores.device).T.unsqueeze(2)
    for row, prompt in enumerate(prompts):  # The filters come in the order that `generate` gives them.
        if top_h := prompt.sampling.top_h:
            scores[row, _dropped("TopHLogitsWarper", top_h, scores[row] / temperature[row])] = -torch.inf
    best, tokens = scores.topk(max(widths))
    ranks = torch.arange(max(widths), device=scores.device)
    odds = (best / temperature).masked_fill(ranks >= top_k, -torch.inf).softmax(dim=1)
    odds *= (odds.cumsum(dim=1) - odds < top_p) & (odds >= min_p * odds[:, :1])
    if rows := [row for row, prompt in enumerate(prompts) if prompt.sampling.typical_p < 1]:
        odds[rows] *= _is_typical(odds[rows], [prompts[row].sampling.typical_p for row in rows])
    for row, prompt in enumerate(prompts):
        if 0 < (epsilon := prompt.sampling.epsilon_cutoff) < 1:
            odds[row, _dropped("EpsilonLogitsWarper", epsilon, odds[row].log())] = 0
        if 0 < (eta := prompt.sampling.eta_cutoff) < 1:
            odds[row, _dropped("EtaLogitsWarper", eta, odds[row].log())] = 0
    totals = odds.cumsum(dim=1)
    return tokens.gather(1, (totals < chance * totals[:, -1:]).sum(dim=1, keepdim=True))[:, 0]


def _is_typical(odds: torch.Tensor, masses: list[float]) -> torch.Tensor:
    """The tokens whose surprise is nearest to the expected one, until they hold a row's mass of its odds."""
    odds = odds / odds.sum(dim=1, keepdim=True)
    distances = (odds.log() + torch.special.entr(odds).sum(dim=1, keepdim=True)).abs()
    ascending, order = distances.sort(dim=1)
    too_few = odds.gather(1, order).cumsum(dim=1)[:, :-1] < odds.new_tensor(masses).unsqueeze(1)
    return torch.le(distances, ascending.gather(1, too_few.sum(dim=1, keepdim=True)))


def _dropped(warper: str, setting: float, scores: torch.Tensor) -> torch.Tensor:
    """Which tokens of one row the library's warper of that name rules out."""
    import transformers

    return torch.isinf(getattr(transformers, warper)(setting)(None, scores.unsqueeze(0))[0])


def _chance(prompt: Prompt) -> float:
    return random.Random(f"{prompt.sampling.seed} {len(prompt.generated)}").random()
