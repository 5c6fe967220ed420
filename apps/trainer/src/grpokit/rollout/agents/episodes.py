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

from grpokit.data.prompts import EMPTY_PROMPT
from grpokit.data.schedule import derive_seed
from grpokit.memory.planner import Planner
from grpokit.metrics.averages import Averages
from grpokit.metrics.rollout import add_sampler_metrics
from grpokit.records import Group, Member, Prompt, Span
from grpokit.retries import Failure
from grpokit.rollout.agents.environments import Environments
from grpokit.rollout.agents.episode import ENDINGS, Episode, Rules
from grpokit.rollout.agents.instances import tools_of
from grpokit.rollout.agents.reader import AgentReader
from grpokit.rollout.agents.runners import Response, SerialRunner, ThreadedRunner
from grpokit.rollout.agents.thread_checks import ThreadChecks, global_random_state
from grpokit.rollout.agents.tools import Outcome, Tool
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
        started = self._start([prompt for prompt in prompts for _ in range(group_size)])
        groups = [started[first : first + group_size] for first in range(0, len(started), group_size)]
        index_of = {one: index for index, group in enumerate(groups) for one in group if isinstance(one, Episode)}
        running = [index_of.keys() & group for group in groups]
        ended: dict[int, Group] = {}

        def end(episode: Episode) -> None:
            index = index_of[episode]
            running[index].discard(episode)
            if running[index] or index in ended:
                return
            ended[index] = _group(prompts[index], groups[index])
            if queue is not None and self.workers != 0:  # Tools that run in turn may share state with rewards too.
                queue.submit(ended[index])

        with self._runner() as runner:
            for batch in _batches(prompts, groups):
                self._play(batch, runner, end)
                add_sampler_metrics(self.sampler, metrics)
        if self.rules and index_of:
            _add_metrics(list(index_of), metrics)
        return [ended.get(index) or _group(prompts[index], group) for index, group in enumerate(groups)]

    def _start(self, prompts: Sequence[Prompt]) -> list[Episode | Failure]:
        tools = {tool.__name__: tool for tool in self.tools}
        if self.environments is None:
            schemas = self.reader.schemas[None]
            return [Episode(prompt.content, prompt.token_ids, prompt.images, tools, schemas) for prompt in prompts]
        with self.span("reset"):
            started = self.environments.start(prompts)
        episodes: list[Episode | Failure] = []
        observed = read = None
        for prompt, outcome in zip(prompts, started, strict=True):
            if isinstance(outcome, Failure):
                episodes.append(outcome)
                continue
            environment, messages = outcome
            name = self.environments.name_for(prompt.columns, prompt.index)
            if read is None or not _is_same(observed, (id(prompt), messages)):  # A group often observes one thing.
                observed = id(prompt), messages
                [read] = self.reader.for_environment(name).encoded([replace(prompt, content=messages)])
            methods = {method.__name__: method for method in tools_of(environment)}
            worker = self.environments.instances.worker_of(environment)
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


def _group(prompt: Prompt, episodes: Sequence[Episode | Failure]) -> Group:
    def left_out(failure: Failure) -> Member:
        return Member(prompt.content or EMPTY_PROMPT, (), Completion((), (), False), left_out=failure.cause)

    return Group(prompt, tuple(one.member() if isinstance(one, Episode) else left_out(one) for one in episodes))


def _batches(prompts: Sequence[Prompt], groups: Sequence[Sequence[Episode | Failure]]) -> Iterator[_Batch]:
    """A group shares its prompt's keys and values, unless its environments differ in their prompts or one has failed.

    Then come the episodes that the batches so far have paused for images, until none is left.
    """
    shared: _Batch = []
    separate: _Batch = []
    numbered = [{member: one for member, one in enumerate(group) if isinstance(one, Episode)} for group in groups]
    for prompt, group, own in zip(prompts, groups, numbered, strict=True):
        if len(own) == len(group) and len({episode.context for episode in own.values()}) == 1:
            shared.append((prompt.seed, list(own.values())))
        else:
            separate += [(derive_seed(prompt.seed, 0, member), [episode]) for member, episode in own.items()]
    yield from filter(None, (shared, separate))
    for restart in count(1):
        paused = [
            (derive_seed(prompt.seed, restart, member), [episode])
            for prompt, own in zip(prompts, numbered, strict=True)
            for member, episode in own.items()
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


def _add_metrics(episodes: Sequence[Episode], metrics: Averages) -> None:
    for episode in episodes:
        metrics.add("tools/call_frequency", len(episode.outcomes))
        metrics.add("episodes/turns", sum(message["role"] == "assistant" for message in episode.messages))
        metrics.update({f"episodes/ended_by/{ending}": ending == episode.ending for ending in ENDINGS})
    outcomes = [outcome for episode in episodes for outcome in episode.outcomes]
    for outcome in outcomes or [Outcome(None)]:
        weight = 1 if outcomes else 1e-9  # which counts only if no rank has a call
        metrics.add("tools/failure_frequency", outcome.failed, weight)
        metrics.add("tools/timeout_frequency", outcome.late, weight)
        metrics.add("tools/call_seconds", outcome.seconds, weight)
