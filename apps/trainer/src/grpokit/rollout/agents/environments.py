"""Environments: objects with state, whose public methods are tools. Each completion has one to itself."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from PIL.Image import Image

from grpokit.data.prompts import EMPTY_PROMPT
from grpokit.records import Messages, Prompt
from grpokit.rollout.agents.thread_checks import Place, ThreadChecks
from grpokit.rollout.agents.threads import Worker
from grpokit.rollout.agents.tools import Tool, as_blocks, as_content, as_text, shows_images
from grpokit.rollout.agents.waiting import await_all

T = TypeVar("T")

_COLUMN = "environment"
_NOT_TOOLS = ("reset", "get_reward")


class Environment(Protocol):
    def reset(self, *args: Any, **row: Any) -> object:
        """Start an episode from a dataset row's columns. Returns text or content blocks for the prompt, or None."""


Factory = Callable[[], Environment]
EnvironmentFactory = Factory | Mapping[str, Factory]
Name = str | None  # a key in a dict of factories, or None for a single factory


class Environments:
    """A pool of instances for each factory.

    Given `checks`, each instance is made and called on one thread of its own, as what it holds may be bound to that.
    Only tools run side by side. The other calls take turns, so their draws from a global generator keep their order.
    """

    def __init__(self, factory: EnvironmentFactory, checks: ThreadChecks | None, device: torch.device) -> None:
        self._checks = checks
        self._device = device
        self._workers: dict[int, Worker | None] = {}  # by the instance's `id`
        self.chosen_by_row = isinstance(factory, Mapping)
        self._factories: dict[Name, Factory] = {}
        if isinstance(factory, Mapping):
            self._factories.update(factory.items())
        else:
            self._factories[None] = factory
        if not self._factories or not all(map(callable, self._factories.values())):
            raise TypeError(
                f"environment_factory={factory!r:.80} cannot make environments. "
                "Pass the class itself, a function without arguments, or a dict of those by name."
            )
        self._pools: dict[Name, list[Environment]] = {name: [] for name in self._factories}
        self.samples = {name: self._instance(name, 0) for name in self._factories}

    def name_for(self, row: Mapping[str, Any], index: int) -> Name:
        if not self.chosen_by_row:
            return None
        name = row.get(_COLUMN)
        names = list(self._factories)
        if name not in names:
            raise ValueError(
                f"Row {index} (counted from 0) has {_COLUMN}={name!r}. With a dict as environment_factory, give each "
                f"row an {_COLUMN!r} among {names}."
            )
        return name

    def reward_funcs(self) -> list["EnvironmentReward"]:
        """One for each class that has `get_reward`."""
        classes = dict.fromkeys(type(sample) for sample in self.samples.values())
        return [EnvironmentReward(cls, self) for cls in classes if callable(getattr(cls, "get_reward", None))]

    def start(self, prompts: Sequence[Prompt]) -> list[tuple[Environment, Messages]]:
        """Reset an instance for each prompt. Returns each with its prompt's messages, the observation appended."""
        instances = []
        in_use: Counter[Name] = Counter()
        for prompt in prompts:
            name = self.name_for(prompt.columns, prompt.index)
            instances.append(self._instance(name, in_use[name]))
            in_use[name] += 1
        resets = [self._reset(instance, prompt) for instance, prompt in zip(instances, prompts, strict=True)]
        return [
            (instance, _with_observation(prompt, observation, instance))
            for instance, prompt, observation in zip(instances, prompts, await_all(resets), strict=True)
        ]

    def worker_of(self, instance: Environment) -> Worker | None:
        return self._workers[id(instance)]

    def call(self, instance: Environment, method: str, /, **arguments: object) -> object:
        name = f"{type(instance).__name__}.{method}"
        return self._run(self.worker_of(instance), name, partial(getattr(instance, method), **arguments))

    def _run(self, worker: Worker | None, name: str, func: Callable[[], T]) -> T:
        if worker is None or self._checks is None:
            return func()
        return worker.submit(partial(self._checks.call, name, Place.OWN_THREAD, func)).result()

    def _reset(self, instance: Environment, prompt: Prompt) -> object:
        row = dict(prompt.columns)
        if prompt.content:
            row = {"prompt": prompt.content, **row}
        if self.chosen_by_row:
            del row[_COLUMN]
        try:
            inspect.signature(instance.reset).bind(**row)
        except TypeError as error:
            raise TypeError(
                f"{type(instance).__name__}.reset is called with the row's columns {list(row)}: {error}. "
                "Name its parameters after columns, and add **kwargs for the rest."
            ) from None
        return self.call(instance, "reset", **copy.deepcopy(row))  # Members must not share what they may change.

    def _instance(self, name: Name, index: int) -> Environment:
        pool = self._pools[name]
        if index == len(pool):
            pool.append(self._make(name))
        elif (worker := self.worker_of(pool[index])) and worker.is_busy:  # with a call that a stop has left behind
            abandoned, pool[index] = pool[index], self._make(name)
            del self._workers[id(abandoned)]
        return pool[index]

    def _make(self, name: Name) -> Environment:
        worker = Worker(self._device) if self._checks else None
        label = "environment_factory" if name is None else f"environment_factory[{name!r}]"
        instance = self._run(worker, label, self._factories[name])
        if not callable(getattr(instance, "reset", None)):
            raise ValueError(
                f"The environment {type(instance).__name__} has no reset method. Add `def reset(self, **row)`."
            )
        if id(instance) in self._workers:
            raise ValueError(
                f"environment_factory returned the same {type(instance).__name__} twice, so completions would "
                "share its state. Make a new one at each call."
            )
        self._workers[id(instance)] = worker
        return instance


class EnvironmentReward:
    """The `get_reward` of one class of environments, as a reward function of that class's name."""

    def __init__(self, cls: type[Any], pool: Environments) -> None:
        self._class = cls
        self._pool = pool
        self.__name__ = cls.__name__

    def __call__(self, environments: Sequence[Any]) -> list[object]:
        # Not `isinstance`: a subclass has a reward function of its own.
        scores = [self._pool.call(one, "get_reward") if type(one) is self._class else None for one in environments]
        return await_all(scores)


def tools_of(instance: Environment) -> list[Tool]:
    methods = inspect.getmembers(type(instance), inspect.isfunction)  # On the class, properties are not evaluated.
    return [getattr(instance, name) for name, _ in methods if name not in _NOT_TOOLS and not name.startswith("_")]


def _with_observation(prompt: Prompt, observation: object, instance: Environment) -> Messages:
    assert not isinstance(prompt.content, str)
    *earlier, last = prompt.content or EMPTY_PROMPT
    if observation is None:
        return [*earlier, dict(last)]
    source = f"{type(instance).__name__}.reset"
    if not isinstance(observation, str | list | Image):
        raise TypeError(f"{source} returned a {type(observation).__name__}. Return text for the prompt, or None.")
    added, content = as_content(observation, source), last.get("content") or ""
    if isinstance(content, str) and not shows_images(added):
        return [*earlier, {**last, "content": content + as_text(added)}]
    blocks = as_blocks(added) if shows_images(added) else [{"type": "text", "text": as_text(added)}]
    return [*earlier, {**last, "content": [*as_blocks(content), *blocks]}]
