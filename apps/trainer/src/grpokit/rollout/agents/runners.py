"""Run the calls of episodes that have ended a turn: each episode on its own thread, or all on the calling one."""

import asyncio
import threading
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from grpokit.records import Span
from grpokit.rollout.agents.episode import Episode, Rules
from grpokit.rollout.agents.thread_checks import Place, ThreadChecks
from grpokit.rollout.agents.threads import Worker
from grpokit.rollout.agents.tools import Call, Outcome, Tool, finish_calls, start_call
from grpokit.rollout.agents.waiting import await_all, call_within
from grpokit_generation import Completion
from grpokit_profiling import profiling_context
from grpokit_rewards import exits_as_errors, gather

Response = Sequence[int] | None  # the tokens after which an episode goes on; None ends it


class SerialRunner:
    def __init__(self, rules: Rules, span: Span) -> None:
        self._rules = rules
        self._span = span

    def round(self, ended: Mapping[Episode, Completion]) -> list[Response]:
        """All episodes' sync tools run in turn, and then their async ones together."""
        turns = {episode: episode.read(completion, self._rules) for episode, completion in ended.items()}
        with self._span("tools"):
            started = [
                finish_calls(
                    [start_call(call, episode.tools, self._invoke) for call in turn.calls],
                    _methods(episode, turn.calls),
                    self._rules.timeout,
                )
                for episode, turn in turns.items()
            ]
            outcomes = await_all(started)
        return [
            episode.answer(turn, theirs, self._rules)
            for (episode, turn), theirs in zip(turns.items(), outcomes, strict=True)
        ]

    def _invoke(self, tool: Tool, arguments: Mapping[str, object]) -> object:
        return call_within(partial(tool, **arguments), self._rules.timeout)


class ThreadedRunner:
    """For one rollout. An episode's turns queue on one thread, so after a restart a turn waits for calls in flight.

    Its sync calls run on a second thread, which is its environment's if it has one, so that the first can give up.
    """

    def __init__(self, rules: Rules, span: Span, checks: ThreadChecks, limit: int | None, device: torch.device) -> None:
        self._rules = rules
        self._span = span
        self._checks = checks
        self._device = device
        self._slots: AbstractContextManager[object] = threading.Semaphore(limit) if limit else nullcontext()
        self._workers: dict[Episode, Worker] = {}  # of the turns
        self._callers: dict[Episode, Worker] = {}  # of the calls, for episodes without an environment
        self._host = threading.Lock()  # With one turn parsed at a time, decoding has one rival for the GIL.
        self._closed: Future[None] = Future()
        self._failure: BaseException | None = None

    def __enter__(self) -> "ThreadedRunner":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an error, async calls are cancelled. A sync call cannot be, and its thread ends when it returns."""
        self._closed.set_result(None)
        workers = [*self._workers.values(), *self._callers.values()]
        for worker in workers:
            worker.close()
        for worker in workers if kind is None else ():
            worker.join()

    def turn(self, episode: Episode, completion: Completion) -> Future[Response]:
        if episode not in self._workers:
            self._workers[episode] = Worker(self._device)
        return self._workers[episode].submit(partial(self._respond, episode, completion))

    def round(self, ended: Mapping[Episode, Completion]) -> list[Response]:
        with self._span("tools"):
            responses = [self.turn(episode, completion) for episode, completion in ended.items()]
            wait(responses, return_when=FIRST_EXCEPTION)
            self._raise_if_over()
            return [response.result() for response in responses]

    def _respond(self, episode: Episode, completion: Completion) -> Response:
        try:
            self._raise_if_over()
            with self._host:
                turn = episode.read(completion, self._rules)
            outcomes = self._run(episode, turn.calls) if turn.calls else []
            with self._host:
                return episode.answer(turn, outcomes, self._rules)
        except BaseException as error:
            # A rollout that starts again has dropped this turn's future, and must not run its calls once more.
            self._failure = self._failure or error
            raise

    def _run(self, episode: Episode, calls: Sequence[Call]) -> list[Outcome]:
        with profiling_context("tool_calls", gpu=False):
            started = []
            for call in calls:
                with self._slots:
                    self._raise_if_over()
                    started.append(start_call(call, episode.tools, partial(self._invoke, episode)))
            self._raise_if_over()
            outcomes = finish_calls(started, _methods(episode, calls), self._rules.timeout)
            if isinstance(outcomes, list):
                return outcomes
            [awaited] = gather([self._until_closed(outcomes)])
            return awaited

    def _invoke(self, episode: Episode, tool: Tool, arguments: Mapping[str, object]) -> object:
        def checked() -> object:
            with torch.no_grad(), exits_as_errors():
                return self._checks.call(f"The tool {tool.__name__!r}", Place.PARALLEL, partial(tool, **arguments))

        worker = episode.worker or self._callers.get(episode) or self._callers.setdefault(episode, Worker(self._device))
        return worker.call(checked, self._rules.timeout, self._closed)

    async def _until_closed(self, outcomes: Awaitable[list[Outcome]]) -> list[Outcome]:
        task = asyncio.ensure_future(outcomes)

        def cancel(_: object) -> None:
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)

        self._closed.add_done_callback(cancel)
        return await task

    def _raise_if_over(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._closed.done():
            raise CancelledError


def _methods(episode: Episode, calls: Sequence[Call]) -> list[bool]:
    """Which calls go to the episode's environment."""
    if episode.environment is None:
        return [False] * len(calls)
    return [getattr(episode.tools.get(call.name), "__self__", None) is episode.environment for call in calls]
