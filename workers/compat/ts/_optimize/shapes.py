"""Which shapes a model is run at. Nothing here needs torch or a clock."""

from collections import defaultdict
from collections.abc import Callable, Sequence


def bucket(size: int, smallest: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on: few shapes, and under a third of each is padding."""
    power = 1 << (max(size, smallest) - 1).bit_length()
    return between if (between := power * 3 // 4) >= max(size, smallest) else power


def passes(
    lengths: Sequence[int], width_of: Callable[[int], int], *, budget: int, overhead: int
) -> list[list[int]]:
    """Group the positions of texts into forward passes, at the least cost.

    A pass costs its tokens, padding included, and `overhead` more. Each text is padded to at least
    `width_of(length)`. A pass holds at most `budget` tokens, unless it is of one text.
    """
    by_width: dict[int, list[int]] = defaultdict(list)
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        by_width[max(width_of(lengths[index]), 1)].append(index)
    widths = list(by_width)
    best = [(0, 0)]  # For the first n widths: the least cost, and where the last group of them starts.
    for end, width in enumerate(widths):
        texts, choices = 0, []
        for start in range(end, -1, -1):
            texts += len(by_width[widths[start]])
            choices.append((best[start][0] + overhead + texts * width, start))
        best.append(min(choices))
    groups: list[list[int]] = []
    end = len(widths)
    while end:
        start = best[end][1]
        texts_in_group = [index for width in widths[start:end] for index in by_width[width]]
        # A power of two, so that a full pass needs no padding to reach a bucket.
        most = 1 << max(budget // widths[end - 1], 1).bit_length() - 1
        groups += [texts_in_group[at : at + most] for at in range(0, len(texts_in_group), most)]
        end = start
    return groups
