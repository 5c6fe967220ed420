"""Keep Python's garbage collector from stalling a step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_PYTHONS_OWN = 10_000  # Python 3.12 starts with some hundred frozen objects.


@contextmanager
def frozen_objects() -> Iterator[None]:
    """Hide the objects that exist now from the collector. Imports make a million, and a full collection walks them."""
    if gc.get_freeze_count() > _PYTHONS_OWN:  # The program has done so itself, and it is not ours to undo.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
