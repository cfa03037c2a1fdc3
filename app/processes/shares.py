"""Which process runs how many of a model's workers. No clock, I/O or lock."""

from workers.spec import ModelSpec

OWNER = 0


def split(total: int, weights: list[int]) -> list[int]:
    """Whole parts that add up to `total`, in proportion to the weights."""
    parts, left, weight_left = [], total, sum(weights)
    for weight in weights:
        parts.append(left * weight // weight_left if weight else 0)
        left, weight_left = left - parts[-1], weight_left - weight
    return parts


def shares(target: int, home: int, processes: int) -> list[int]:
    """Workers are dealt out one by one from `home` on, so that scaling moves none."""
    each, extra = divmod(target, processes)
    return [each + ((index - home) % processes < extra) for index in range(processes)]


def needs_one_process(spec: ModelSpec, *, on_cpu: bool, processes: int) -> bool:
    """Whether the model keeps a promise that takes one queue, or one view of the hardware."""
    return (
        not on_cpu
        or bool(spec.parallel_type)
        or spec.elastic
        or spec.sequence_batching
        or spec.refuse_when_busy
        or spec.strict_batch_delay
        or spec.queue_size < processes
    )
