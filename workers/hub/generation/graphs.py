"""CUDA graphs for the steps of transformers' continuous batching engine."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.generation.continuous_batching.requests import RequestStatus

from ts._optimize.cuda import refusing_to_wait

READ_TOKENS = (4096, 8192, 16_384, 32_768, 65_536)  # How much of the cache a graph reads.


class StepGraphs:
    """A fixed set of CUDA graphs. Creating one records them all, and raises if the model cannot be recorded.

    Left to itself, the engine records a graph for each new shape of step, without limit and while clients
    wait. Here a step that gives each request one token is padded to a recorded shape. Others run as they are.
    """

    def __init__(self, processor: Any, model: Any) -> None:
        self._runner, self._step = processor.model_runner, processor.inputs_and_outputs
        cache, most_rows = processor.cache, processor.cb_config.max_requests_per_batch
        self._reads = sorted({min(size, cache.max_tokens_read) for size in READ_TOKENS})
        self._usual_padding, self._runner.maybe_pad_inputs = self._runner.maybe_pad_inputs, self._padding

        rows = sorted({min(2**power, most_rows) for power in range(most_rows.bit_length() + 1)})
        # Flash attention finds a request's pages through a table, so one graph suits any length.
        reads = [0] if cache.max_block_table_length else self._reads
        with _failing_cleanly(self._runner):
            for read in reversed(reads):  # The largest come first, so that the others reuse their memory.
                for count in reversed(rows):
                    self._record(model, count, read)
        cache.reset()

    def choose(self, *, allowed: bool) -> None:
        """Have the step that is prepared replay its graph, or run without one if it has none."""
        self._inputs()
        self._runner.use_cuda_graph_decode = allowed and self._step.get_graph() is not None

    def _padding(self, tokens: int, read: int, requests: int, by_table: bool) -> tuple[int, int]:
        padded_tokens, padded_read = self._usual_padding(tokens, read, requests, by_table)
        if tokens == requests and not by_table:
            padded_read = next((size for size in self._reads if size >= read), padded_read)
        return padded_tokens, padded_read

    def _inputs(self) -> Any:
        step = self._step
        if step.max_length_q == 1 and not step.use_block_table:
            # The longest request is part of a graph's key, though attention needs only a bound on it.
            step.max_length_k = dict.fromkeys(step.max_length_k, step.max_kv_read + step.num_q_tokens)
        return step.get_model_kwargs(use_padding=True)

    def _record(self, model: Any, rows: int, read: int) -> None:
        runner = self._runner
        with runner._fake_requests(1, RequestStatus.DECODING, 1, 1) as requests:
            self._step.prepare_batch_tensors(
                requests, runner.logit_processor, not read, rows, read, use_padding=True
            )
            runner.compute_batch(model, self._inputs())
            self._step.retrieve_device_outputs()  # It waits, since the next graph's inputs replace these.


@contextlib.contextmanager
def _failing_cleanly(runner: Any) -> Iterator[None]:
    """The library's warm-up passes may wait for the GPU. The pass that it records may not."""
    forward = runner._forward_process_and_sample

    def without_waiting(*inputs: Any) -> None:
        with refusing_to_wait() if torch.cuda.is_current_stream_capturing() else contextlib.nullcontext():
            forward(*inputs)

    runner._forward_process_and_sample = without_waiting
    try:
        yield
    finally:
        del runner._forward_process_and_sample
