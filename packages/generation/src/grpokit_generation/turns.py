"""What happens when a row's turn ends: the caller is asked, and the row goes on or its group may be complete."""

import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import torch

from grpokit_generation.completion import Completion, Transcript

Key = tuple[int, int]  # A prompt's index, and a member's index in its group.
Respond = Callable[[Mapping[Key, Completion]], Mapping[Key, Sequence[int]]]
OnTurn = Callable[[Key, Completion], Future[Sequence[int] | None]]
OnGroup = Callable[[int, list[Completion]], object]

_PATIENCE = 0.1  # seconds of waiting between two calls of `on_step`


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    respond: Respond | None = None
    on_turn: OnTurn | None = None
    on_group: OnGroup | None = None
    on_step: Callable[[], object] | None = None


class Turns:
    """The engine and `generate` both report turns here, and ask which rows go on."""

    def __init__(
        self, groups: list[list[Transcript]], callbacks: Callbacks, vocab_size: int, device: torch.device
    ) -> None:
        self.groups = groups
        self.paused: dict[Key, Completion] = {}  # Rows whose turn has ended, and whose response is not taken yet.
        self.has_asked = False
        self.may_start_threads = bool(callbacks.on_turn or callbacks.on_group)
        self._callbacks = callbacks
        self._in_turns = bool(callbacks.respond or callbacks.on_turn)
        self._vocab_size = vocab_size
        self._device = device
        self._arrivals: SimpleQueue[tuple[Key, Future[Any]]] = SimpleQueue()
        self._ended: list[dict[int, Completion]] = [{} for _ in groups]

    def transcript(self, key: Key) -> Transcript:
        return self.groups[key[0]][key[1]]

    def completions(self) -> list[list[Completion]]:
        return [_in_order(group) for group in self._ended]

    def tick(self) -> None:
        if self._callbacks.on_step:
            self._callbacks.on_step()

    def end_turn(self, key: Key) -> None:
        self.paused[key] = self.transcript(key).completion(in_turns=self._in_turns)
        if self._callbacks.on_turn is None:
            return
        future = self._ask(self._callbacks.on_turn, key, self.paused[key])
        if not isinstance(future, Future):
            raise TypeError(
                f"on_turn returned {future!r:.60}. Return a concurrent.futures.Future of the token ids to append, "
                "or of None to end the row."
            )
        future.add_done_callback(lambda done: self._arrivals.put((key, done)))

    def take_responses(self, *, idle: bool, crowded: bool = False) -> dict[Key, bool]:
        """Whether each of some paused rows goes on. Its transcript then holds what the caller appended.

        `idle` says that no row decodes, and `crowded` that rows wait for the memory of paused ones.
        """
        if not self.paused:
            return {}
        if self._callbacks.on_turn:
            responses = self._arrived(wait=idle)
        elif self._callbacks.respond:
            responses = self._round(self._callbacks.respond) if idle or crowded else {}
        else:
            responses = dict.fromkeys(self.paused)
        return {key: self._apply(key, response) for key, response in responses.items()}

    def _arrived(self, *, wait: bool) -> dict[Key, Any]:
        responses: dict[Key, Any] = {}
        with suppress(Empty):
            while True:
                key, future = self._arrivals.get(block=wait and not responses, timeout=_PATIENCE)
                responses[key] = future
        return {key: future.result() for key, future in responses.items()}

    def _round(self, respond: Respond) -> dict[Key, Any]:
        keys = sorted(self.paused)
        responses = self._ask(respond, {key: self.paused[key] for key in keys})
        if not isinstance(responses, Mapping) or not all(key in self.paused for key in responses):
            raise TypeError(
                f"respond returned {responses!r:.80}. Return a dict from some of the keys that it was given "
                "to the token ids to append, or {} to end every row."
            )
        return {key: responses.get(key) for key in keys}

    def _ask(self, callback: Callable[..., Any], *arguments: object) -> Any:
        self.has_asked = True
        with torch.autocast(self._device.type, enabled=False):
            return callback(*arguments)

    def _apply(self, key: Key, response: Any) -> bool:
        completion = self.paused.pop(key)
        if response is not None:
            transcript = self.transcript(key)
            transcript.start_turn(self._checked(key, response))
            if transcript.room:
                return True
            completion = transcript.completion(in_turns=True)
        prompt, member = key
        group = self._ended[prompt]
        group[member] = completion
        if self._callbacks.on_group and len(group) == len(self.groups[prompt]):
            self._callbacks.on_group(prompt, _in_order(group))
        return False

    def _checked(self, key: Key, response: Any) -> list[int]:
        source = "respond returned" if self._callbacks.respond else "on_turn's future gave"
        try:
            tokens = [operator.index(token) for token in response]
        except TypeError:
            raise TypeError(f"{source} {response!r:.60} for row {key}. Tokenize it first.") from None
        if outside := [token for token in tokens if not 0 <= token < self._vocab_size]:
            raise ValueError(
                f"{source} token id {outside[0]} for row {key}, but the model's ids run from 0 to "
                f"{self._vocab_size - 1}. Use the model's own tokenizer."
            )
        if len(tokens) > (room := self.transcript(key).room):
            raise ValueError(
                f"{source} {len(tokens)} tokens for row {key}, where max_new_tokens leaves room for {room}. "
                "Shorten them, or end the row."
            )
        return tokens


def _in_order(group: Mapping[int, Completion]) -> list[Completion]:
    return [group[member] for member in range(len(group))]
