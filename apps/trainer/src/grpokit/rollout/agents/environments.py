"""Environments: objects with state, whose public methods are tools. Each completion has one to itself."""

import copy
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from PIL.Image import Image

from grpokit.config import GRPOConfig, settings
from grpokit.data.prompts import EMPTY_PROMPT
from grpokit.records import Messages, Prompt
from grpokit.retries import Failure
from grpokit.rollout.agents.instances import Environment, Instances
from grpokit.rollout.agents.thread_checks import ThreadChecks
from grpokit.rollout.agents.tools import as_blocks, as_content, as_text, shows_images
from grpokit.rollout.agents.waiting import await_all

_COLUMN = "environment"

Factory = Callable[[], Environment]
EnvironmentFactory = Factory | Mapping[str, Factory]
Name = str | None  # a key in a dict of factories, or None for a single factory
Started = tuple[Environment, Messages] | Failure  # The messages are the prompt's, with the observation appended.
_Slot = tuple[Name, int]


class Environments:
    """A pool of instances for each factory.

    Only tools run side by side. Other sync calls take turns, so their draws from a global generator keep their order.
    """

    def __init__(self, factory: EnvironmentFactory, checks: ThreadChecks | None, args: GRPOConfig) -> None:
        self.instances = Instances(checks, args.device, args.tool_timeout)
        self._retries = settings.retries(args)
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
        self.samples = {name: self._instance((name, 0)) for name in self._factories}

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
        return [EnvironmentReward(cls, self.instances) for cls in classes if callable(getattr(cls, "get_reward", None))]

    def start(self, prompts: Sequence[Prompt]) -> list[Started]:
        """Reset an instance for each prompt. One that fails is closed, and a new one is tried."""
        slots: list[_Slot] = []
        in_use: Counter[Name] = Counter()
        for prompt in prompts:
            name = self.name_for(prompt.columns, prompt.index)
            slots.append((name, in_use[name]))
            in_use[name] += 1
        begun: list[Started | Awaitable[Started]] = []
        streak = 0
        for slot, prompt in zip(slots, prompts, strict=True):
            # In an outage the rest go straight to the retries, which do not wait for each one's timeout.
            begun.append(begun[-1] if streak >= self._retries.outage else self._begin(slot, prompt))
            streak = streak + 1 if isinstance(begun[-1], Failure) and self._retries.count else 0
        started: list[Started] = await_all(begun)

        def again(place: int) -> Failure | None:
            self.instances.discard(slots[place])
            outcomes: list[Started] = await_all([self._begin(slots[place], prompts[place])])
            started[place] = outcomes[0]
            return outcomes[0] if isinstance(outcomes[0], Failure) else None

        failed = {place: outcome for place, outcome in enumerate(started) if isinstance(outcome, Failure)}
        for place in self._retries.run(failed, again):
            self.instances.discard(slots[place])
        return started

    def close(self) -> None:
        self.instances.close()

    def _begin(self, slot: _Slot, prompt: Prompt) -> Started | Awaitable[Started]:
        subject = "The environment's reset"
        try:
            instance = self._instance(slot)
            observation = self._reset(instance, prompt)
        except Exception as error:
            return Failure.of(subject, error)

        async def awaited(result: Awaitable[object]) -> Started:
            try:
                return instance, _with_observation(prompt, await result, instance)
            except Exception as error:
                return Failure.of(subject, error)

        if inspect.isawaitable(observation):
            return awaited(observation)
        return instance, _with_observation(prompt, observation, instance)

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
        own = copy.deepcopy(row)  # Members must not share what they may change.
        return self.instances.call(instance, "reset", **own)

    def _instance(self, slot: _Slot) -> Environment:
        name = slot[0]
        label = "environment_factory" if name is None else f"environment_factory[{name!r}]"
        return self.instances.get(slot, self._factories[name], label)


class EnvironmentReward:
    """The `get_reward` of one class of environments, as a reward function of that class's name."""

    def __init__(self, cls: type[Any], pool: Instances) -> None:
        self._class = cls
        self._pool = pool
        self.__name__ = cls.__name__

    def __call__(self, environments: Sequence[Any]) -> list[object]:
        # Not `isinstance`: a subclass has a reward function of its own.
        scores = [self._pool.call(one, "get_reward") if type(one) is self._class else None for one in environments]
        return await_all(scores)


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
