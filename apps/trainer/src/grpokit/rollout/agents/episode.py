"""One completion of several turns: its messages, and the tokens that answer each turn."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from grpokit.data.images.messages import has_media
from grpokit.records import Member, Messages
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.instances import Environment
from grpokit.rollout.agents.restarts import joined, with_response
from grpokit.rollout.agents.threads import Worker
from grpokit.rollout.agents.tools import Call, Outcome, Schema, Tool, as_content
from grpokit_generation import Completion
from grpokit_models import Placed

logger = logging.getLogger("grpokit")

ENDINGS = ("answer", "length", "long_result", "max_iterations")


@dataclass(frozen=True, slots=True)
class Rules:
    """What all episodes of a rollout share."""

    chat: ToolChat
    max_rounds: int | None
    max_tokens: int  # of a completion
    timeout: float | None  # of a call


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn that has been read. It has calls to run, a recorded response, or neither if the episode ends."""

    completion: Completion  # up to the end of the turn
    calls: Sequence[Call] = ()
    closing: Sequence[int] = ()  # the template's end of the turn, where a stop string came before it
    recorded: list[int] | None = None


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
class Episode:
    """It is kept when a rollout runs out of memory and starts again. One thread at a time uses it."""

    prompt: str | Messages
    prompt_ids: tuple[int, ...]
    images: Placed  # of the prompt and the completion so far
    tools: Mapping[str, Tool]
    schemas: Sequence[Schema]
    environment: Environment | None = None
    worker: Worker | None = None  # the environment's thread
    messages: Messages = field(default_factory=list)
    rounds: list[_Round] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)  # of all calls
    stopped_by: str | None = None  # the limit that ended it at a call
    final: Completion | None = None
    before: Completion | None = None  # what earlier calls of the sampler wrote, up to a result with images
    paused: Completion | None = None  # the same for the next call

    @property
    def context(self) -> tuple[tuple[int, ...], Placed]:
        """The sampler's prompt."""
        return self.prompt_ids + (self.before.token_ids if self.before else ()), self.images

    def go_on(self) -> None:
        self.before, self.paused = self.paused, None

    def whole(self, completion: Completion, rules: Rules | None) -> Completion:
        return joined(self.before, completion, rules.max_tokens) if self.before and rules else completion

    def read(self, completion: Completion, rules: Rules) -> Turn:
        """Take in the completion's last turn, unless it was seen before the rollout started again."""
        if self.final or self.paused:
            return Turn(completion)
        completion = self.whole(completion, rules)
        earlier = self.rounds[-1].token_ids if self.rounds else ()
        if completion.token_ids[: len(earlier)] != earlier:
            return Turn(completion, recorded=self._replay(completion))

        ids, before = completion.token_ids[len(earlier) :], (*self.prompt_ids, *earlier)
        closing = rules.chat.closing_tokens(ids) if completion.finished else []
        message, calls = rules.chat.read_reply((*ids, *closing), before, self.schemas, completion.finished)
        if closing and not calls:  # The end of a call does not belong in an answer.
            message, calls = rules.chat.read_reply(ids, before, self.schemas, completion.finished)
        self.messages.append(message)
        if calls and len(self.rounds) != rules.max_rounds:
            return Turn(completion, calls, closing)
        self.final = completion
        self.stopped_by = "max_iterations" if calls else None
        return Turn(completion)

    def answer(self, turn: Turn, outcomes: Sequence[Outcome], rules: Rules) -> list[int] | None:
        """The tokens after which the episode goes on, or None if it ends or pauses."""
        if not turn.calls:
            return turn.recorded
        self.outcomes += outcomes
        results = [
            {"role": "tool", "name": call.name, "content": as_content(outcome.result, f"The tool {call.name!r}")}
            for call, outcome in zip(turn.calls, outcomes, strict=True)
        ]
        images = None
        if has_media(results):
            results = rules.chat.opened(results)
            images = rules.chat.result_images(results)
        response = [*turn.closing, *(images.token_ids if images else rules.chat.result_tokens(results))]
        length = len(turn.completion.token_ids) + len(response)
        if length + bool(images) > rules.max_tokens:  # An image is shown only if a token can follow it.
            self.final, self.stopped_by = turn.completion, "long_result"
            return None
        self.rounds.append(_Round(turn.completion, len(self.messages), response))
        self.messages += results
        if images is None:
            return response
        self.images += ((len(self.prompt_ids) + length - len(images.token_ids), images),)
        self.paused = with_response(turn.completion, response)
        return None

    @property
    def ending(self) -> str:
        """One of `ENDINGS`."""
        assert self.final is not None
        return (self.stopped_by or "answer") if self.final.finished else "length"

    def member(self) -> Member:
        assert self.final is not None
        arguments = {}
        if self.environment is not None:
            arguments["environments"] = self.environment
        return Member(
            self.prompt,
            self.prompt_ids,
            replace(self.final, sampled=None),
            mask=self.final.sampled,
            messages=self.messages or None,  # Where no tool is on offer, no turn is read.
            arguments=arguments,
            images=self.images,
        )

    def _replay(self, completion: Completion) -> list[int] | None:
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
