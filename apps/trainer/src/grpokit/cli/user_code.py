"""Load the file or the module that a flag names, as in file.py:name or module.name."""

import importlib
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

from grpokit.errors import UsageError


def place_and_name(name: str) -> tuple[str, str]:
    place, _, last = name.rpartition(":" if ":" in name else ".")
    return place, last


def load_module(place: str, name: str, kind: str) -> ModuleType:
    """`place` is the file or the module in `name`, which names a `kind` of thing."""
    is_file = place.endswith(".py")
    if is_file and not Path(place).expanduser().is_file():
        raise UsageError(
            f"The {kind} file {place!r} does not exist. Check the path; the working folder is {Path.cwd()}."
        )
    try:
        if is_file:
            return _run_file(Path(place).expanduser().resolve())
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(place)
    except Exception as error:  # The user's own code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename.endswith(Path(place).name)]
        where = f" at line {lines[-1]}" if lines else ""
        message = f"Cannot load the {kind} {name!r}: {place} fails{where} with {type(error).__name__}: {error}"
        if isinstance(error, ImportError) and str(error.name).partition(".")[0] == "trl":
            message += ". Import from grpokit.rewards in place of trl.rewards."
        raise UsageError(message) from error


@cache
def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"grpokit_reward_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module
