"""The converter's job: export a model, and keep the result only if it is right and quicker than torch."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.modeling_outputs import BaseModelOutput

from ts._optimize.checks import MIN_SPEED_UP
from ts._optimize.optimizer import Unsafe
from workers.hub.generating import float_noise
from workers.hub.seq2seq.compiled import CompiledModel
from workers.hub.seq2seq.export import export
from workers.hub.seq2seq.runtime import PARTS, Runtime, files_of, read_graph

MAX_INT8_DIVERGENCE = 0.02  # From torch's probabilities of the next token, in nats on average.
_INT8_PARTS = [f"{part}-int8" for part in PARTS]
_TIMING_ROUNDS = 2
_TIMED_TOKENS = 24
_CHECKED_TOKENS = 8
_TEXT_TOKENS = 48


class _Timing(NamedTuple):
    encoder: float
    decoder: float


@torch.no_grad()
def convert(model: Any, int8: bool, folder: Path) -> dict[str, Any]:
    """Returns the names of the two `graphs`, their `gain`, and any reason why they are `without_int8`."""
    trial = _Trial(model)
    graphs = export(model, trial.inputs)
    for name, graph in zip(PARTS, graphs, strict=True):
        _save(graph, folder, name)
    compiled = _load(model, folder, list(PARTS))
    if not (error := trial.error(compiled)) <= float_noise(model):
        raise Unsafe(f"its scores differ from torch's by {error:.1g} of the largest")
    names, without_int8 = list(PARTS), ""
    smaller = [_load(model, folder, _compress(graphs, folder))] if int8 else []
    on_torch, timing, *others = trial.time([model, compiled, *smaller])
    del compiled, smaller
    if int8:
        try:
            names, timing = _choose_int8(model, folder, trial, timing, others[0])
        except Unsafe as cause:
            without_int8 = str(cause)
    if (gain := sum(on_torch) / sum(timing)) < MIN_SPEED_UP:
        raise Unsafe(f"it ran at only {gain:.2f} times the speed of torch")
    for file in folder.iterdir():
        if file.stem not in names:
            file.unlink()
    return {"graphs": names, "gain": gain, "without_int8": without_int8}


def _compress(graphs: list[Any], folder: Path) -> list[str]:
    import nncf

    for name, graph in zip(_INT8_PARTS, graphs, strict=True):
        _save(nncf.compress_weights(graph), folder, name)
    return _INT8_PARTS


def _choose_int8(
    model: Any, folder: Path, trial: "_Trial", plain: _Timing, int8: _Timing
) -> tuple[list[str], _Timing]:
    """Smaller weights help a decoder, which waits for memory. For an encoder it depends on the CPU."""
    gains = [before / after for before, after in zip(plain, int8, strict=True)]
    if max(gains) < MIN_SPEED_UP:
        raise Unsafe(f"it ran at only {max(gains):.2f} times the speed of float32")
    chosen = [
        (_INT8_PARTS[index], int8[index]) if gain >= MIN_SPEED_UP else (PARTS[index], plain[index])
        for index, gain in enumerate(gains)
    ]
    names = [name for name, _ in chosen]
    if not (divergence := trial.divergence(_load(model, folder, names))) <= MAX_INT8_DIVERGENCE:
        raise Unsafe(f"its probabilities differ from torch's by {divergence:.2g} nats a token")
    return names, _Timing(*(seconds for _, seconds in chosen))


def _save(graph: Any, folder: Path, name: str) -> None:
    import openvino

    openvino.serialize(graph, *files_of(folder, name))


def _load(model: Any, folder: Path, names: list[str]) -> CompiledModel:
    return CompiledModel(model, Runtime([read_graph(folder, name) for name in names], threads=1))


class _Trial:
    """Two made-up inputs with two beams each, and the scores that torch gives them."""

    def __init__(self, model: Any) -> None:
        torch.manual_seed(0)
        config, self._settings = model.config, {}
        if model.main_input_name == "input_ids":
            mask = torch.arange(_TEXT_TOKENS) < torch.tensor([[_TEXT_TOKENS], [_TEXT_TOKENS // 3]])
            self.inputs = [torch.randint(config.vocab_size, mask.shape), mask.long()]
        else:
            self.inputs = [torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions) / 2]
            self._settings = {"force_unique_generate_call": True}
        self._rows = torch.tensor([0, 0, 1, 1])
        self._tokens = torch.randint(config.vocab_size, (len(self._rows), _CHECKED_TOKENS))
        self._tokens[:, 0] = model.generation_config.decoder_start_token_id
        self._expected = model(
            encoder_outputs=(model.get_encoder()(*self.inputs)[0][self._rows],),
            attention_mask=self.inputs[1][self._rows] if self.inputs[1:] else None,
            decoder_input_ids=self._tokens,
        ).logits

    def error(self, compiled: CompiledModel) -> float:
        return float((self._scores(compiled) - self._expected).abs().max() / self._expected.abs().max())

    def divergence(self, compiled: CompiledModel) -> float:
        found, expected = self._scores(compiled).log_softmax(-1), self._expected.log_softmax(-1)
        return float((expected.exp() * (expected - found)).sum(-1).mean())

    def _scores(self, compiled: CompiledModel) -> torch.Tensor:
        """The same scores twice: each sequence in one pass, and then a token at a time as in a search."""
        encoded = compiled.get_encoder()(*self.inputs)[0][self._rows]
        alone = [
            compiled((row[None],), each[None]).logits for row, each in zip(encoded, self._tokens, strict=True)
        ]
        stepped = torch.empty_like(self._expected)
        for index in range(_CHECKED_TOKENS):
            order = [1, 0, 3, 2] if index % 2 else [0, 1, 2, 3]  # The beams keep changing places.
            output = compiled.step((encoded,), self._tokens[order, : index + 1])
            stepped[order, index] = output.logits[:, -1]
        return torch.stack([torch.cat(alone), stepped])

    def time(self, models: list[Any]) -> list[_Timing]:
        """Each one's best of a few turns, in CPU time, since the server is at work meanwhile."""
        rounds = [[self._time(each) for each in models] for _ in range(_TIMING_ROUNDS)]
        return [_Timing(*map(min, zip(*turns, strict=True))) for turns in zip(*rounds, strict=True)]

    def _time(self, model: Any) -> _Timing:
        """A short greedy search, and one with beams, which most of these models use unless asked not to."""
        settings = self._settings | {"min_new_tokens": _TIMED_TOKENS, "max_new_tokens": _TIMED_TOKENS}
        started = time.process_time()
        encoded = model.get_encoder()(*(each[:1] for each in self.inputs))[0]
        between = time.process_time()
        for beams in 1, 2:
            model.generate(encoder_outputs=BaseModelOutput(encoded), num_beams=beams, **settings)
        return _Timing(between - started, time.process_time() - between)
