"""Find the reward functions that `--reward_funcs` names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from grpokit.cli.errors import UsageError, did_you_mean
from grpokit.rewards import answer_reward

BUILT_IN = {"answer_reward": answer_reward}


def load_reward(name: str) -> Callable[..., Any]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    place, _, function = name.rpartition(":" if ":" in name else ".")
    if not place or not function or name.endswith(".py"):
        raise UsageError(
            f"{name!r} does not name a reward function.{did_you_mean(name, BUILT_IN)} "
            f"Write file.py:function, module.function or a built-in name ({', '.join(BUILT_IN)})."
        )
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise UsageError(
            f"The reward file {place!r} does not exist. Check the path; the working folder is {Path.cwd()}."
        )
    try:
        module = _run_file(Path(place).expanduser().resolve()) if place.endswith(".py") else _import(place)
    except Exception as error:  # The user's own code can raise anything.
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.endswith(Path(place).name)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(
            f"Cannot load the reward {name!r}: {place} fails{where} with {type(error).__name__}: {error}"
        ) from error
    found = getattr(module, function, None)
    if not callable(found) or inspect.isclass(found):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no function {function!r}. It defines: {', '.join(known) or 'none'}.")
    return found


@cache
def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"grpokit_reward_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)
