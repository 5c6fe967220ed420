"""Environments: objects with state, whose public methods are tools. Each completion has one to itself."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from grpokit.records import Messages, Prompt
from grpokit.rollout.agents.tools import Tool, as_content, as_text
from grpokit.rollout.agents.waiting import resolved

_COLUMN = "environment"
EMPTY_PROMPT: Messages = [{"role": "user", "content": ""}]


class Environments:
    """A pool of instances for each factory. A lone factory goes by the name None."""

    def __init__(self, factory: Any) -> None:
        self.chosen_by_row = isinstance(factory, Mapping)
        self._factories: dict[Any, Callable[[], Any]] = dict(factory) if self.chosen_by_row else {None: factory}
        if not self._factories or not all(map(callable, self._factories.values())):
            raise TypeError(
                f"environment_factory={factory!r:.80} cannot make environments. "
                "Pass the class itself, a function without arguments, or a dict of those by name."
            )
        self._pools: dict[Any, list[Any]] = {name: [] for name in self._factories}
        self.samples = {name: next(self._instances(name)) for name in self._factories}

    def name_for(self, row: Mapping[str, Any], index: int) -> Any:
        if not self.chosen_by_row:
            return None
        if (name := row.get(_COLUMN)) not in list(self._factories):
            raise ValueError(
                f"Row {index} (counted from 0) has {_COLUMN}={name!r}. With a dict as environment_factory, give each "
                f"row an {_COLUMN!r} among {list(self._factories)}."
            )
        return name

    def reward_funcs(self) -> list[Callable[..., Any]]:
        kinds = dict.fromkeys(type(sample) for sample in self.samples.values())
        return [_reward_of(kind) for kind in kinds if callable(getattr(kind, "get_reward", None))]

    def start(self, prompts: Sequence[Prompt]) -> list[tuple[Any, Messages]]:
        """Reset an instance for each prompt, and return it with the prompt that its observation completes."""
        supplies = {name: self._instances(name) for name in self._factories}
        instances = [next(supplies[self.name_for(prompt.columns, prompt.index)]) for prompt in prompts]
        observations = resolved([self._reset(*pair) for pair in zip(instances, prompts, strict=True)])
        return [
            (instance, _observed(prompt, observation, instance))
            for instance, prompt, observation in zip(instances, prompts, observations, strict=True)
        ]

    def _reset(self, instance: Any, prompt: Prompt) -> Any:
        row = {"prompt": prompt.content, **prompt.columns} if prompt.content else dict(prompt.columns)
        if self.chosen_by_row:
            del row[_COLUMN]
        try:
            inspect.signature(instance.reset).bind(**row)
        except TypeError as error:
            raise TypeError(
                f"{type(instance).__name__}.reset is called with the row's columns {list(row)}: {error}. "
                "Name its parameters after columns, and add **kwargs for the rest."
            ) from None
        return instance.reset(**copy.deepcopy(row))  # A group's members must not share what they may change.

    def _instances(self, name: Any) -> Iterator[Any]:
        pool = self._pools[name]
        for index in count():
            if index == len(pool):
                instance = self._factories[name]()
                if not callable(getattr(instance, "reset", None)):
                    raise ValueError(
                        f"The environment {type(instance).__name__} has no reset method. Add `def reset(self, **row)`."
                    )
                if any(instance is other for others in self._pools.values() for other in others):
                    raise ValueError(
                        f"environment_factory returned the same {type(instance).__name__} twice, so completions would "
                        "share its state. Make a new one at each call."
                    )
                pool.append(instance)
            yield pool[index]


def methods_of(instance: Any) -> list[Tool]:
    # Looking at the class leaves properties unevaluated.
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    return [getattr(instance, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"]


def _observed(prompt: Prompt, observation: Any, instance: Any) -> Messages:
    source = f"{type(instance).__name__}.reset"
    assert not isinstance(prompt.content, str)
    *earlier, last = prompt.content or EMPTY_PROMPT
    if observation is None:
        return [*earlier, dict(last)]
    if not isinstance(observation, str | list):
        raise TypeError(f"{source} returned a {type(observation).__name__}. Return text for the prompt, or None.")
    text, content = as_text(as_content(observation, source)), last.get("content") or ""
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*earlier, {**last, "content": content}]


def _reward_of(kind: type[Any]) -> Callable[..., Any]:
    def reward(environments: Sequence[Any], **_: Any) -> list[Any]:
        # A subclass has a reward column of its own.
        return resolved([instance.get_reward() if type(instance) is kind else None for instance in environments])

    reward.__name__ = kind.__name__
    return reward
