"""A rollout of several turns: sample, run the calls, append their results, and sample on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grpokit.data.schedule import derive_seed
from grpokit.memory.planner import Planner
from grpokit.metrics.averages import Averages
from grpokit.records import Group, Member, Messages, Prompt, Span
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.environments import Environments, methods_of
from grpokit.rollout.agents.reader import AgentReader
from grpokit.rollout.agents.tools import Call, Schema, Tool, as_content, run_calls
from grpokit_generation import Completion, Sampler

logger = logging.getLogger("grpokit")


@dataclass(frozen=True, slots=True)
class _Round:
    """A turn that called tools, and what came back."""

    completion: Completion  # up to the end of that turn
    messages: int  # how many there were at that point
    response: list[int]


@dataclass(eq=False)
class _Episode:
    """One completion in the making. It outlives an attempt that runs out of memory."""

    prompt: str | Messages
    prompt_ids: tuple[int, ...]
    tools: Mapping[str, Tool]
    schemas: Sequence[Schema]
    environment: Any
    messages: Messages = field(default_factory=list)
    rounds: list[_Round] = field(default_factory=list)
    calls: int = 0
    failures: int = 0
    final: Completion | None = None

    @property
    def turn_start(self) -> int:
        return len(self.rounds[-1].completion.token_ids) + len(self.rounds[-1].response) if self.rounds else 0


@dataclass(frozen=True, kw_only=True)
class Episodes:
    sampler: Sampler
    planner: Planner
    reader: AgentReader
    chat: ToolChat | None  # None if there are environments but no tools
    tools: Sequence[Tool]
    environments: Environments | None
    max_rounds: int | None
    span: Span

    def __call__(self, prompts: Sequence[Prompt], group_size: int, metrics: Averages) -> list[Group]:
        episodes = self._start([prompt for prompt in prompts for _ in range(group_size)])
        groups = [episodes[first : first + group_size] for first in range(0, len(episodes), group_size)]
        # A group shares its prompt's keys and values, unless its environments gave it different prompts.
        together, apart = [], []
        for prompt, group in zip(prompts, groups, strict=True):
            if len({episode.prompt_ids for episode in group}) == 1:
                together.append((prompt.seed, group))
            else:
                apart += [(derive_seed(prompt.seed, 0, member), [episode]) for member, episode in enumerate(group)]
        for batch in filter(None, (together, apart)):
            self._play([seed for seed, _ in batch], [group for _, group in batch])
        if self.chat:
            calls = sum(episode.calls for episode in episodes)
            metrics.add("tools/call_frequency", calls / len(episodes), len(episodes))
            failures = sum(episode.failures for episode in episodes)
            metrics.add("tools/failure_frequency", failures / max(1, calls), calls or 1e-9)  # 0 if no rank has a call
        return [Group(prompt, tuple(map(self._member, group))) for prompt, group in zip(prompts, groups, strict=True)]

    def _start(self, prompts: Sequence[Prompt]) -> list[_Episode]:
        tools = {tool.__name__: tool for tool in self.tools}
        if self.environments is None:
            schemas = self.reader.schemas[None]
            return [_Episode(prompt.content, prompt.token_ids, tools, schemas, None) for prompt in prompts]
        with self.span("reset"):
            started = self.environments.start(prompts)
        episodes = []
        for prompt, (environment, messages) in zip(prompts, started, strict=True):
            name = self.environments.name_for(prompt.columns, prompt.index)
            ids = self.reader.for_environment(name).encode(messages, prompt.index)
            methods = {method.__name__: method for method in methods_of(environment)}
            episodes.append(_Episode(messages, ids, tools | methods, self.reader.schemas[name], environment))
        return episodes

    def _play(self, seeds: Sequence[int], groups: Sequence[Sequence[_Episode]]) -> None:
        prompts = [group[0].prompt_ids for group in groups]

        def respond(rows: Mapping[tuple[int, int], Completion]) -> dict[tuple[int, int], list[int]]:
            episodes = {key: groups[key[0]][key[1]] for key in rows}
            responses = self._respond({episodes[key]: completion for key, completion in rows.items()})
            return {key: responses[episode] for key, episode in episodes.items() if episode in responses}

        responder = respond if self.chat else None
        for attempt in self.planner.rollout_attempts(max(map(len, prompts))):
            with attempt:
                sampled = self.sampler.sample(prompts, len(groups[0]), seeds=seeds, respond=responder)
        for group, completions in zip(groups, sampled, strict=True):
            for episode, completion in zip(group, completions, strict=True):
                episode.final = episode.final or completion

    def _respond(self, turns: Mapping[_Episode, Completion]) -> dict[_Episode, list[int]]:
        """The tokens to append to the episodes that go on."""
        assert self.chat is not None
        responses, calls = {}, {}
        for episode, completion in turns.items():
            if episode.final is not None:
                continue
            if episode.rounds and not _follows(completion, episode.rounds[-1]):
                if (response := _replay(episode, completion)) is not None:
                    responses[episode] = response
                continue
            ids, start = completion.token_ids, episode.turn_start
            before = (*episode.prompt_ids, *ids[:start])
            message, made = self.chat.read_reply(ids[start:], before, episode.schemas, completion.finished)
            episode.messages.append(message)
            if made and len(episode.rounds) != self.max_rounds:
                calls[episode] = made
            else:
                episode.final = completion
        for episode, results in self._run(calls).items():
            response = self.chat.result_tokens(results)
            if len(turns[episode].token_ids) + len(response) > self.sampler.config.max_new_tokens:
                episode.final = turns[episode]
                continue
            episode.rounds.append(_Round(turns[episode], len(episode.messages), response))
            episode.messages += results
            responses[episode] = response
        return responses

    def _run(self, calls: Mapping[_Episode, Sequence[Call]]) -> dict[_Episode, Messages]:
        listed = [(episode, call) for episode, made in calls.items() for call in made]
        with self.span("tools"):
            outcomes = run_calls([(call, episode.tools) for episode, call in listed])
        results: dict[_Episode, Messages] = {episode: [] for episode in calls}
        for (episode, call), outcome in zip(listed, outcomes, strict=True):
            episode.calls += 1
            episode.failures += outcome.failed
            content = as_content(outcome.result, f"The tool {call.name!r}")
            results[episode].append({"role": "tool", "name": call.name, "content": content})
        return results

    def _member(self, episode: _Episode) -> Member:
        assert episode.final is not None
        return Member(
            episode.prompt,
            episode.prompt_ids,
            replace(episode.final, sampled=None),
            mask=episode.final.sampled,
            messages=episode.messages if self.chat else None,
            arguments={} if self.environments is None else {"environments": episode.environment},
        )


def _follows(completion: Completion, last: _Round) -> bool:
    played = (*last.completion.token_ids, *last.response)
    return completion.token_ids[: len(played)] == played


def _replay(episode: _Episode, completion: Completion) -> list[int] | None:
    """The recorded response to a turn that is sampled again, after the rollout ran out of memory.

    In a smaller batch, rounding may draw another token. The tools have acted on the first attempt, so that one stays.
    """
    for played in episode.rounds:
        if played.completion.token_ids == completion.token_ids:
            return played.response
    logger.warning("A completion changed when it was sampled again, so it is cut off after its last tool call.")
    episode.final = replace(episode.rounds[-1].completion, finished=False)
    del episode.messages[episode.rounds[-1].messages :]
    return None
