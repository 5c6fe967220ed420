"""Hear the warnings that grpokit logs, without changing where they are printed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("grpokit")


class _Listener(logging.Handler):
    def __init__(self, receive: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._receive = receive

    def emit(self, record: logging.LogRecord) -> None:
        # logging prints a warning by itself only while it finds no handler, and now it finds this one.
        handlers = list(_handlers(logging.getLogger(record.name)))
        if logging.lastResort and handlers[:1] == [self] and all(isinstance(one, _Listener) for one in handlers):
            logging.lastResort.handle(record)
        self._receive(record.getMessage())


def _handlers(source: logging.Logger | None) -> Iterator[logging.Handler]:
    while source is not None:
        yield from source.handlers
        if not source.propagate:
            return
        source = source.parent


@contextmanager
def listening(receive: Callable[[str], None]) -> Iterator[None]:
    listener = _Listener(receive)
    logger.addHandler(listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)
