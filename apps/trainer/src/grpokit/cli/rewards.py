"""Find the reward functions that `--reward_funcs` names."""

import inspect
import re
from collections.abc import Callable

from grpokit import rewards
from grpokit.cli.user_code import load_module, place_and_name
from grpokit.errors import UsageError, did_you_mean

BUILT_IN = rewards.__all__

_OUR_PLACES = re.compile(r"(trl|grpokit)\.rewards(\.\w+)?|grpokit_rewards")


def load_reward(name: str, max_completion_length: int) -> Callable[..., object]:
    place, function = place_and_name(name)
    if function in BUILT_IN and (not place or _OUR_PLACES.fullmatch(place)):
        return _built_in(function, max_completion_length)
    if _OUR_PLACES.fullmatch(place):
        raise UsageError(f"{name!r} is not a built-in reward. They are: {', '.join(BUILT_IN)}.")
    if not place or not function or name.endswith(".py"):
        raise UsageError(
            f"{name!r} does not name a reward function.{did_you_mean(name, BUILT_IN)} "
            f"Write file.py:function, module.function or a built-in name ({', '.join(BUILT_IN)})."
        )
    module = load_module(place, name, "reward")
    found = getattr(module, function, None)
    if not callable(found) or inspect.isclass(found):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no function {function!r}. It defines: {', '.join(known) or 'none'}.")
    return found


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
