"""Find the reward functions that `--reward_funcs` names."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

from grpokit import rewards
from grpokit.errors import UsageError, did_you_mean

BUILT_IN = rewards.__all__

_OUR_PLACES = re.compile(r"(trl|grpokit)\.rewards(\.\w+)?|grpokit_rewards")


def load_reward(name: str, max_completion_length: int) -> Callable[..., object]:
    place, _, function = name.rpartition(":" if ":" in name else ".")
    if function in BUILT_IN and (not place or _OUR_PLACES.fullmatch(place)):
        return _built_in(function, max_completion_length)
    if _OUR_PLACES.fullmatch(place):
        raise UsageError(f"{name!r} is not a built-in reward. They are: {', '.join(BUILT_IN)}.")
    if not place or not function or name.endswith(".py"):
        raise UsageError(
            f"{name!r} does not name a reward function.{did_you_mean(name, BUILT_IN)} "
            f"Write file.py:function, module.function or a built-in name ({', '.join(BUILT_IN)})."
        )
    module = _load_module(place, name)
    found = getattr(module, function, None)
    if not callable(found) or inspect.isclass(found):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no function {function!r}. It defines: {', '.join(known) or 'none'}.")
    return found


def _load_module(place: str, name: str) -> ModuleType:
    """`place` is the file or the module in the reward's `name`."""
    is_file = place.endswith(".py")
    if is_file and not Path(place).expanduser().is_file():
        raise UsageError(
            f"The reward file {place!r} does not exist. Check the path; the working folder is {Path.cwd()}."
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
        message = f"Cannot load the reward {name!r}: {place} fails{where} with {type(error).__name__}: {error}"
        if isinstance(error, ImportError) and str(error.name).partition(".")[0] == "trl":
            message += ". Import from grpokit.rewards in place of trl.rewards."
        raise UsageError(message) from error


def _built_in(name: str, max_completion_length: int) -> Callable[..., object]:
    if name == "get_judge_reward":
        raise UsageError(
            "get_judge_reward needs a model and a template. Write `judge = get_judge_reward(...)` in a file, "
            "and name it as file.py:judge."
        )
    settings = {
        "get_code_reward": (),
        "get_cosine_scaled_reward": (max_completion_length,),
        "get_repetition_penalty_reward": (),
        "get_soft_overlong_punishment": (1280, 256),  # as in `trl grpo`
    }
    found = getattr(rewards, name)
    return found(*settings[name]) if name in settings else found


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
