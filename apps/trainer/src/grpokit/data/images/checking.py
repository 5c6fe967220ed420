"""Open every image of a dataset before training starts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

from grpokit.data.images.messages import blocks_of, pictures_of
from grpokit.records import Messages

THREADS = 4  # Pillow and torch release the GIL.
_BATCH = 4 * THREADS


def telling_rows(rows: Sequence[int], messages: Callable[[int], Messages], threads: int) -> list[int]:
    """Make the messages of each row, which opens its images. Returns those that a processor may reject.

    Those are the first with each sequence of roles, and the extremes in text, number of images, size and shape.
    """
    found: dict[object, tuple[float, int]] = {}
    with ThreadPoolExecutor(threads) as pool:
        measures = _in_batches(pool.map if threads > 1 else map, lambda row: _measures(messages(row)), rows)
        for row, own in zip(rows, tqdm(measures, "Opening images", len(rows), delay=2, leave=False), strict=True):
            for name, value in own.items():
                if name not in found or value > found[name][0]:
                    found[name] = value, row
    return sorted({row for _, row in found.values()})


def _in_batches(run: Callable[..., Iterable[Any]], work: Callable[[int], Any], rows: Sequence[int]) -> Iterator[Any]:
    """So that an error need not wait for all other rows."""
    for first in range(0, len(rows), _BATCH):
        yield from run(work, rows[first : first + _BATCH])


def _measures(chat: Messages) -> dict[object, float]:
    sizes = [picture.size for picture in pictures_of(chat)]
    roles = tuple((message["role"], bool(pictures_of([message]))) for message in chat)
    measures: dict[object, float] = {roles: 0, "text": sum(len(str(one.get("text", ""))) for one in blocks_of(chat))}
    if sizes:
        measures["count"] = len(sizes)
        measures["pixels"] = sum(width * height for width, height in sizes)
        measures["shape"] = max(max(size) / min(size) for size in sizes)
        measures["smallness"] = -min(map(min, sizes))
    return measures
