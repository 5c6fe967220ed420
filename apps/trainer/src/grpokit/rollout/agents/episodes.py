"""A rollout of several turns: sample, run the calls, append their results, and sample on.

On the engine, a completion goes on from its cached keys and values, and others decode while it waits.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import torch

from grpokit.data.schedule import derive_seed
from grpokit.memory.planner import Planner
from grpokit.metrics.averages import Averages
from grpokit.metrics.rollout import add_sampler_metrics
from grpokit.records import Group, Prompt, Span
from grpokit.rollout.agents.environments import Environments, tools_of
from grpokit.rollout.agents.episode import Episode, Rules
from grpokit.rollout.agents.reader import AgentReader
from grpokit.rollout.agents.runners import Response, SerialRunner, ThreadedRunner
from grpokit.rollout.agents.thread_checks import ThreadChecks, global_random_state
from grpokit.rollout.agents.tools import Tool
from grpokit.rollout.sources import GroupQueue
from grpokit_generation import Completion, Sampler

Key = tuple[int, int]  # a prompt's index in a call of the sampler, and a member's index
Runner = SerialRunner | ThreadedRunner
_Batch = list[tuple[int, list[Episode]]]  # seeds, each with the episodes that share its prompt


@dataclass(frozen=True, kw_only=True)
class Episodes:
    sampler: Sampler
    planner: Planner
    reader: AgentReader
    rules: Rules | None  # None if there are environments but no tools
    tools: Sequence[Tool]
    environments: Environments | None
    workers: int | None  # as `tool_workers`
    lockstep: bool  # whether rows wait for each other's calls, so that no batch depends on how long those take
    checks: ThreadChecks
    device: torch.device
    span: Span

    def __call__(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, queue: GroupQueue | None
    ) -> list[Group]:
        episodes = self._start([prompt for prompt in prompts for _ in range(group_size)])
        groups = [episodes[first : first + group_size] for first in range(0, len(episodes), group_size)]
        index_of = {episode: index for index, group in enumerate(groups) for episode in group}
        running = [set(group) for group in groups]
        ended: dict[int, Group] = {}

        def end(episode: Episode) -> None:
            index = index_of[episode]
            running[index].discard(episode)
            if running[index] or index in ended:
                return
            ended[index] = Group(prompts[index], tuple(one.member() for one in groups[index]))
            if queue is not None and self.workers != 0:  # Tools that run in turn may share state with rewards too.
                queue.submit(ended[index])

        with self._runner() as runner:
            for batch in _batches(prompts, groups):
                self._play(batch, runner, end)
                add_sampler_metrics(self.sampler, metrics)
        if self.rules:
            _add_tool_metrics(episodes, metrics)
        return [ended[index] for index in range(len(groups))]

    def _start(self, prompts: Sequence[Prompt]) -> list[Episode]:
        tools = {tool.__name__: tool for tool in self.tools}
        if self.environments is None:
            schemas = self.reader.schemas[None]
            return [Episode(prompt.content, prompt.token_ids, prompt.images, tools, schemas) for prompt in prompts]
        with self.span("reset"):
            started = self.environments.start(prompts)
        episodes = []
        observed = read = None
        for prompt, (environment, messages) in zip(prompts, started, strict=True):
            name = self.environments.name_for(prompt.columns, prompt.index)
            if read is None or not _is_same(observed, (id(prompt), messages)):  # A group often observes one thing.
                observed = id(prompt), messages
                [read] = self.reader.for_environment(name).encoded([replace(prompt, content=messages)])
            methods = {method.__name__: method for method in tools_of(environment)}
            worker = self.environments.worker_of(environment)
            content = read.content if read.images else messages
            offered = tools | methods, self.reader.schemas[name]
            episodes.append(Episode(content, read.token_ids, read.images, *offered, environment, worker))
        return episodes

    @contextmanager
    def _runner(self) -> Iterator[Runner | None]:
        if self.rules is None:
            yield None
        elif self.workers == 0:
            yield SerialRunner(self.rules, self.span)
        else:
            before = global_random_state()
            with ThreadedRunner(self.rules, self.span, self.checks, self.workers, self.device) as runner:
                yield runner
            if global_random_state() != before:
                self.checks.warn_of_random_draws()

    def _play(self, batch: _Batch, runner: Runner | None, end: Callable[[Episode], None]) -> None:
        seeds = [seed for seed, _ in batch]
        groups = [group for _, group in batch]
        prompts, images = zip(*(group[0].context for group in groups), strict=True)

        def on_turn(key: Key, completion: Completion) -> Future[Response]:
            assert isinstance(runner, ThreadedRunner)
            return runner.turn(groups[key[0]][key[1]], completion)

        def respond(rows: Mapping[Key, Completion]) -> dict[Key, Sequence[int]]:
            assert runner is not None
            responses = runner.round({groups[index][member]: row for (index, member), row in rows.items()})
            return {key: response for key, response in zip(rows, responses, strict=True) if response is not None}

        def on_group(index: int, completions: Sequence[Completion]) -> None:
            for episode, completion in zip(groups[index], completions, strict=True):
                if not episode.paused:
                    episode.final = episode.final or episode.whole(completion, self.rules)
                    end(episode)

        sample = functools.partial(
            self.sampler.sample, prompts, len(groups[0]), seeds=seeds, on_group=on_group, images=images
        )
        for attempt in self.planner.rollout_attempts(max(map(len, prompts))):
            with attempt:
                if runner is None:
                    sample()
                elif self.lockstep:
                    sample(respond=respond)
                else:
                    sample(on_turn=on_turn)


def _batches(prompts: Sequence[Prompt], groups: Sequence[list[Episode]]) -> Iterator[_Batch]:
    """A group shares its prompt's keys and values, unless its environments gave it different prompts.

    Then come the episodes that the batches so far have paused for images, until none is left.
    """
    shared: _Batch = []
    separate: _Batch = []
    for prompt, group in zip(prompts, groups, strict=True):
        if len({episode.context for episode in group}) == 1:
            shared.append((prompt.seed, group))
        else:
            separate += [(derive_seed(prompt.seed, 0, member), [episode]) for member, episode in enumerate(group)]
    yield from filter(None, (shared, separate))
    for restart in count(1):
        paused = [
            (derive_seed(prompt.seed, restart, member), [episode])
            for prompt, group in zip(prompts, groups, strict=True)
            for member, episode in enumerate(group)
            if episode.paused
        ]
        if not paused:
            return
        for _, [episode] in paused:
            episode.go_on()
        yield paused


def _is_same(one: object, other: object) -> bool:
    try:
        return one == other
    except (ValueError, RuntimeError):  # Arrays and tensors do not say.
        return False


def _add_tool_metrics(episodes: Sequence[Episode], metrics: Averages) -> None:
    calls = sum(episode.calls for episode in episodes)
    failures = sum(episode.failures for episode in episodes)
    metrics.add("tools/call_frequency", calls / len(episodes), len(episodes))
    if calls:
        metrics.add("tools/failure_frequency", failures / calls, calls)
    else:
        metrics.add("tools/failure_frequency", 0.0, 1e-9)  # This weight counts only if no rank has a call.
