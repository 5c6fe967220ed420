"""How large a row or a config may be. Each limit is far above real use."""

import re
from collections.abc import Iterable, Iterator, Mapping

ROW_CHARACTERS = 64_000_000
ROW_LINES = 1_000_000  # of a table
COLUMNS = 1_000
DEPTH = 64
CONFIG_CHARACTERS = 250_000

ROW_TOO_LARGE = f"the row is over the limit of {ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_MANY_LINES = f"the row is over the limit of {ROW_LINES:,} lines. Close its quote, or shorten it."
TOO_MANY_COLUMNS = f"there are more columns than the limit of {COLUMNS:,}. Keep those that rewards need."
TOO_DEEP = f"the nesting is over the limit of {DEPTH} levels. Flatten it."

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def size_or_text_fault(row: Mapping[str, object]) -> str | None:
    size = 0
    level: list[Iterable[object]] = [row]
    for _ in range(DEPTH):
        containers = level
        level = []
        for value in _members(containers):
            size += 1
            if isinstance(value, str | bytes):
                size += len(value)
                if isinstance(value, str) and not value.isascii() and (half := _SURROGATE.search(value)):
                    return f"{half.group()!r} is half of a character, as left by cutting an emoji. Remove it."
            elif isinstance(value, dict | list | tuple):
                level.append(value)
        if size > ROW_CHARACTERS:
            return ROW_TOO_LARGE
        if not level:
            return None
    return TOO_DEEP


def _members(containers: list[Iterable[object]]) -> Iterator[object]:
    for container in containers:
        yield from container
        if isinstance(container, dict):
            yield from container.values()
