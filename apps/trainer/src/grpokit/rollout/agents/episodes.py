"""A rollout of several turns: sample, run the calls, append their results, and sample on.

On the engine, a completion goes on from its cached keys and values.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from grpokit.data.schedule import derive_seed
from grpokit.memory.planner import Planner
from grpokit.metrics.averages import Averages
from grpokit.records import Group, Member, Messages, Prompt, Span
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.environments import Environment, Environments, tools_of
from grpokit.rollout.agents.reader import AgentReader
from grpokit.rollout.agents.tools import Call, Schema, Tool, as_content, run_calls
from grpokit_generation import Completion, Sampler

logger = logging.getLogger("grpokit")


@dataclass(frozen=True, slots=True)
class _Round:
    """A turn that called tools, and what came back."""

    completion: Completion  # up to the end of that turn
    message_count: int  # at that point
    response: list[int]  # the results, and the opening of the next turn

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The whole completion, up to where the next turn starts."""
        return (*self.completion.token_ids, *self.response)


@dataclass(eq=False)
class _Episode:
    """The state of one completion. It is kept when a rollout runs out of memory and starts again."""

    prompt: str | Messages
    prompt_ids: tuple[int, ...]
    tools: Mapping[str, Tool]
    schemas: Sequence[Schema]
    environment: Environment | None
    messages: Messages = field(default_factory=list)
    rounds: list[_Round] = field(default_factory=list)
    calls: int = 0
    failures: int = 0
    final: Completion | None = None

    @property
    def turn_start(self) -> int:
        if not self.rounds:
            return 0
        return len(self.rounds[-1].token_ids)

    def is_resampled(self, completion: Completion) -> bool:
        """Whether the completion lacks a recorded round, as it does when the rollout has started again."""
        if not self.rounds:
            return False
        return completion.token_ids[: self.turn_start] != self.rounds[-1].token_ids

    def replay(self, completion: Completion) -> list[int] | None:
        """The recorded response to a turn that was sampled again. If that turn has changed, the episode ends.

        In a smaller batch, rounding may draw another token. The tools have acted on the first attempt, so it is kept.
        """
        for recorded in self.rounds:
            if recorded.completion.token_ids == completion.token_ids:
                return recorded.response
        logger.warning("A completion changed when it was sampled again, so it is cut off after its last tool call.")
        last = self.rounds[-1]
        self.final = replace(last.completion, finished=False)
        del self.messages[last.message_count :]
        return None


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
        shared: list[tuple[int, list[_Episode]]] = []
        separate: list[tuple[int, list[_Episode]]] = []
        for prompt, group in zip(prompts, groups, strict=True):
            if len({episode.prompt_ids for episode in group}) == 1:
                shared.append((prompt.seed, group))
            else:
                separate += [(derive_seed(prompt.seed, 0, member), [episode]) for member, episode in enumerate(group)]
        for batch in (shared, separate):
            if batch:
                self._play([seed for seed, _ in batch], [group for _, group in batch])
        if self.chat:
            _add_tool_metrics(episodes, metrics)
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
            methods = {method.__name__: method for method in tools_of(environment)}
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
        responses = {}
        calls = {}
        for episode, completion in turns.items():
            if episode.final is not None:
                continue
            if episode.is_resampled(completion):
                response = episode.replay(completion)
                if response is not None:
                    responses[episode] = response
                continue
            turn_calls = self._read_turn(episode, completion)
            if turn_calls and len(episode.rounds) != self.max_rounds:
                calls[episode] = turn_calls
            else:
                episode.final = completion

        for episode, results in self._run(calls).items():
            completion = turns[episode]
            response = self.chat.result_tokens(results)
            if len(completion.token_ids) + len(response) > self.sampler.config.max_new_tokens:
                episode.final = completion
                continue
            episode.rounds.append(_Round(completion, len(episode.messages), response))
            episode.messages += results
            responses[episode] = response
        return responses

    def _read_turn(self, episode: _Episode, completion: Completion) -> list[Call]:
        """Add the completion's last turn to the episode's messages, and return its calls."""
        assert self.chat is not None
        before = (*episode.prompt_ids, *completion.token_ids[: episode.turn_start])
        turn = completion.token_ids[episode.turn_start :]
        message, calls = self.chat.read_reply(turn, before, episode.schemas, completion.finished)
        episode.messages.append(message)
        return calls

    def _run(self, calls: Mapping[_Episode, Sequence[Call]]) -> dict[_Episode, Messages]:
        listed = [(episode, call) for episode in calls for call in calls[episode]]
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
        arguments = {}
        if episode.environment is not None:
            arguments["environments"] = episode.environment
        return Member(
            episode.prompt,
            episode.prompt_ids,
            replace(episode.final, sampled=None),
            mask=episode.final.sampled,
            messages=episode.messages if self.chat else None,
            arguments=arguments,
        )


def _add_tool_metrics(episodes: Sequence[_Episode], metrics: Averages) -> None:
    calls = sum(episode.calls for episode in episodes)
    failures = sum(episode.failures for episode in episodes)
    metrics.add("tools/call_frequency", calls / len(episodes), len(episodes))
    if calls:
        metrics.add("tools/failure_frequency", failures / calls, calls)
    else:
        metrics.add("tools/failure_frequency", 0.0, 1e-9)  # This weight counts only if no rank has a call.
