"""Column names, which match whatever their case and stray spaces."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from grpokit.data import limits
from grpokit.errors import FileError, UsageError

Record = dict[str, Any]

_INVISIBLE = dict.fromkeys([0xFEFF, 0x200B])
_LISTED = 30


def plain_name(name: str) -> str:
    return " ".join(name.translate(_INVISIBLE).split()).lower()


def plain_names(names: Collection[str], path: Path, line: int) -> list[str]:
    if len(names) > limits.COLUMNS:
        raise FileError(path, line, limits.TOO_MANY_COLUMNS)
    spellings: dict[str, str] = {}
    for name in names:
        plain = plain_name(name)
        if plain in spellings:
            also = "" if name == spellings[plain] else f" and {name!r:.60}, which count as the same"
            raise FileError(path, line, f"two columns are named {spellings[plain]!r:.60}{also}. Rename one.")
        spellings[plain] = name
    return list(spellings)


def find_column(name: str, columns: Collection[str], source: str) -> str | None:
    if name in columns:
        return name
    found = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(found) > 1:
        raise UsageError(f"In {source}, {name!r} could mean {found[0]!r} or {found[1]!r}. Spell it as one of them.")
    return found[0] if found else None


def require_column(name: str, flag: str, columns: Collection[str], source: str) -> str:
    found = find_column(name, columns, source)
    if found is None:
        raise UsageError(f"{source} has no column {name!r}. Set {flag} to one of: {listing(columns)}.")
    return found


def listing(columns: Iterable[str]) -> str:
    names = [name[:60] for name in columns]
    text = ", ".join(names[:_LISTED])
    if len(names) > _LISTED:
        text += f" and {len(names) - _LISTED} more"
    return text
