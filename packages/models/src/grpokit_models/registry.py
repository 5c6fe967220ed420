"""Everything that the files in `families/` define, by `model_type`. Adding a file there is all it takes."""

from collections.abc import Iterator
from importlib import import_module
from pkgutil import iter_modules

from grpokit_models import families
from grpokit_models.family import Family, HeadOnly, Wrapper


def _definitions() -> Iterator[object]:
    for file in iter_modules(families.__path__):
        yield from vars(import_module(f"{families.__name__}.{file.name}")).values()


FAMILIES = {entry.model_type: entry for entry in _definitions() if isinstance(entry, Family)}
WRAPPERS = {entry.model_type: entry for entry in _definitions() if isinstance(entry, Wrapper)}
HEADS_ONLY = {name: entry for entry in _definitions() if isinstance(entry, HeadOnly) for name in entry.model_types}
