"""Call reward functions by keyword, and check what they return."""

import copy
import functools
import inspect
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from grpokit_rewards.failures import exits_as_errors, is_no_bug
from grpokit_rewards.waiting import TimeLimitError, check_timeout, gather, time_limit

logger = logging.getLogger("grpokit.rewards")

RewardFunc = Callable[..., Any]
Span = Callable[[str], AbstractContextManager[Any]]
Searches = list[tuple[Exception, Callable[[float | None], str]]]


class Rewards:
    """Reward functions with their names and weights.

    Args:
        funcs: Plain or async functions, or callable objects such as a `RewardModel`.
        weights: One for each function. Default: 1.
        timeout: Seconds that a function may take on one batch, after which it is interrupted by a TimeoutError.
    """

    def __init__(
        self, funcs: Sequence[RewardFunc], weights: Sequence[float] | None = None, *, timeout: float | None = None
    ) -> None:
        check_timeout(timeout)
        if not funcs:
            raise ValueError("reward_funcs is empty. Pass a function that returns one number per completion.")
        if weights is not None and len(weights) != len(funcs):
            raise ValueError(f"There are {len(weights)} weights for {len(funcs)} reward functions. Give one each.")
        self._rewards: list[_Reward] = []
        for position, func in enumerate(funcs, start=1):
            if not callable(func) or inspect.isclass(func):
                found = f"the class {func.__name__}" if inspect.isclass(func) else f"a {type(func).__name__}"
                raise TypeError(f"reward_funcs holds {found}, where a function belongs, or a callable instance.")
            name = _name(func)
            while name in self.names:
                name = f"{name}_{position}"
            self._rewards.append(_Reward(name, func))
        self.weights = [1.0] * len(funcs) if weights is None else [float(weight) for weight in weights]
        self.funcs = tuple(funcs)
        self._timeout, self._warned = timeout, False
        self._deferred: Searches | None = None

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self._rewards]

    def only(self, names: Collection[str], timeout: float | None) -> "Rewards":
        """Some of the functions, with this time limit."""
        kept = [place for place, name in enumerate(self.names) if name in names]
        if len(kept) == len(self._rewards) and timeout == self._timeout:
            return self
        some = copy.copy(self)
        some._rewards, some.weights = [self._rewards[i] for i in kept], [self.weights[i] for i in kept]
        some.funcs, some._timeout, some._warned = tuple(self.funcs[i] for i in kept), timeout, True
        return some

    def check(self, offered: Collection[str]) -> None:
        """Raise if a function needs an argument that is not among those that it will be offered."""
        for reward in self._rewards:
            if missing := [name for name in reward.required if name not in offered]:
                raise ValueError(
                    f"The reward function {reward.name!r} needs {missing[0]!r}, which is not a column of the dataset. "
                    f"Rename the column or the parameter. Available: {', '.join(offered)}."
                )

    @contextmanager
    def deferred_searches(self) -> Iterator[Searches]:
        """In this block a function that raises is not called again to find the completion that it fails on.

        The list gets the error and that search, which takes a time limit and returns a sentence. A caller can so save
        its work first.
        """
        earlier, self._deferred = self._deferred, []
        try:
            yield self._deferred
        finally:
            self._deferred = earlier

    def score(
        self,
        arguments: Mapping[str, Any],
        *,
        on_request: Mapping[str, Callable[[], Any]] | None = None,
        span: Span = nullcontext,
        labels: Sequence[str] = (),
        outages: dict[str, Exception] | None = None,
    ) -> list[list[float]]:
        """Each function's score for each completion, unweighted, with NaN where it does not apply.

        Args:
            arguments: The keyword arguments, `completions` among them. A function without `**kwargs` gets those
                that it names.
            on_request: Makers of costly arguments. Each runs at most once, for the functions that name its argument.
            span: Gives a context to time each function in, from the function's name.
            labels: What to call each completion in an error. Default: its position.
            outages: If given, it gets each error that is transient or an `ExitError`, by the function's name. That
                function's scores are NaN, and the others still run.
        """
        rows = len(arguments["completions"])
        makers = {name: functools.cache(make) for name, make in (on_request or {}).items()}
        scores: dict[str, list[float]] = {}

        failures: list[tuple[_Reward, Exception]] = []

        def run(reward: _Reward) -> None:
            with span(reward.name), reward.watched(failures):
                result = reward.result(arguments, makers)
            scores[reward.name] = reward.check(result, rows)

        async def run_async(reward: _Reward) -> None:
            with _noting(outages, [reward], scores):
                with span(reward.name), reward.watched(failures), exits_as_errors():
                    result = _listed(await reward.call(arguments, makers))
                scores[reward.name] = reward.check(result, rows)

        try:
            for reward in (reward for reward in self._rewards if not reward.is_async):
                with _noting(outages, [reward], scores), self._naming_late([reward], scores), time_limit(self._timeout):
                    run(reward)
            if waiting := [reward for reward in self._rewards if reward.is_async]:
                with _noting(outages, waiting, scores), self._naming_late(waiting, scores), time_limit(self._timeout):
                    gather([run_async(reward) for reward in waiting])
        except Exception as error:
            for reward in (reward for reward, failure in failures if failure is error):
                self._explain(error, reward.name, functools.partial(reward.blame, error, arguments, makers, labels))
            raise
        if outages:
            return [[math.nan] * rows if name in outages else scores[name] for name in self.names]
        unscored = sum(all(map(math.isnan, row)) for row in zip(*scores.values(), strict=True))
        if unscored and not self._warned:
            self._warned = True
            logger.warning(
                "%d of %d completions got None from every reward function (%s), so they teach nothing. "
                "Check their rows, such as their solutions. This warning comes once.",
                *(unscored, rows, ", ".join(self.names)),
            )
        return [scores[name] for name in self.names]

    @contextmanager
    def _naming_late(self, running: Sequence["_Reward"], finished: Collection[str]) -> Iterator[None]:
        """When the time limit is reached, name the running functions that are not in `finished` by then."""
        try:
            yield
        except TimeLimitError as error:
            names = " and ".join(repr(reward.name) for reward in running if reward.name not in finished)
            message = f"The reward function {names} took over {self._timeout} s. Mend it, or raise reward_timeout."
            raise TimeoutError(message).with_traceback(error.__traceback__) from None

    def _explain(self, error: Exception, name: str, blame: Callable[[], str]) -> None:
        def search(timeout: float | None) -> str:
            with suppress(TimeoutError), time_limit(timeout):
                return blame()
            return f"The search for a completion that it fails on took over {timeout} s."

        error.add_note(f"This error came from the reward function {name!r}.")
        if (deferred := self._deferred) is None:
            error.add_note(search(self._timeout))
        else:
            deferred.append((error, search))


class _Reward:
    def __init__(self, name: str, func: RewardFunc) -> None:
        self.name, self._func = name, func
        self.is_async = any(map(inspect.iscoroutinefunction, (_unwrap(func), type(_unwrap(func)).__call__)))
        parameters = inspect.signature(func, follow_wrapped=not inspect.isfunction(func)).parameters.values()
        named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
        self.required = [item.name for item in named if item.default is item.empty]
        self._named = {item.name for item in named} | set(inspect.signature(func).parameters)  # of what it wraps too
        self._takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters)

    def call(self, arguments: Mapping[str, Any], makers: Mapping[str, Callable[[], Any]]) -> Any:
        given = {name: value for name, value in arguments.items() if self._takes_all or name in self._named}
        made = {name: make() for name, make in makers.items() if name in self._named and name not in given}
        # Lists of its own, so that a function which sorts or edits them cannot move the next one's scores.
        return self._func(**_copied(given | made))

    def result(self, arguments: Mapping[str, Any], makers: Mapping[str, Callable[[], Any]]) -> Any:
        with exits_as_errors():
            result = self.call(arguments, makers)
            return _listed(gather([result])[0] if inspect.isawaitable(result) else result)

    @contextmanager
    def watched(self, failures: list[tuple["_Reward", Exception]]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures.append((self, error))
            raise

    def blame(
        self,
        error: Exception,
        arguments: Mapping[str, Any],
        makers: Mapping[str, Callable[[], Any]],
        labels: Sequence[str],
    ) -> str:
        """Call the function on ever smaller halves of the batch, to find a completion that gives the same error."""
        completions = arguments["completions"]
        whole = {name: make() for name, make in makers.items() if name in self._named} | dict(arguments)
        whole |= {hook: lambda *_, **__: None for hook in ("log_extra", "log_metric") if hook in whole}
        columns = [name for name, value in whole.items() if isinstance(value, list) and len(value) == len(completions)]

        def fails(rows: range) -> bool:
            try:
                self.result(whole | {name: whole[name][rows.start : rows.stop] for name in columns}, {})
            except Exception as again:
                return repr(again) == repr(error)
            return False

        suspects = range(len(completions))
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = next(filter(fails, halves), range(0))
        if not suspects:
            return "It did not fail that way on any one completion, so the cause may have passed, or lie in the batch."
        row = suspects[0]
        return f"It fails on {labels[row] if labels else f'completion {row}'}: {completions[row]!r:.300}"

    def check(self, result: Any, rows: int) -> list[float]:
        if not isinstance(result, list) or len(result) != rows:
            got = f"{len(result)} values" if isinstance(result, list) else f"one {type(result).__name__}"
            raise ValueError(
                f"The reward function {self.name!r} returned {got} for {rows} completions. "
                "Return a list with one number, or None, per completion."
            )
        return [self._number(value, row) for row, value in enumerate(result)]

    def _number(self, value: Any, row: int) -> float:
        if value is None:
            return math.nan
        value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
        if not hasattr(value, "__float__") or getattr(value, "ndim", False) or math.isinf(value):
            raise ValueError(
                f"The reward function {self.name!r} returned {value!r:.60} for completion {row}. "
                "Return a finite number, or None where the function does not apply."
            )
        return float(value)


@contextmanager
def _noting(outages: dict[str, Exception] | None, running: Sequence[_Reward], done: Collection[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if outages is None or not is_no_bug(error):
            raise
        for reward in running:
            if reward.name not in done:
                outages.setdefault(reward.name, error)


def _listed(result: Any) -> Any:
    if hasattr(result, "tolist"):
        return result.tolist()
    ordered = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set)
    return list(result) if ordered else result


def _copied(value: Any) -> Any:
    """Lists and dicts are copied at every depth, and the other objects in them are shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return list(value) if value and type(value[0]) is int else [_copied(item) for item in value]
    return value


def _unwrap(func: RewardFunc) -> RewardFunc:
    return _unwrap(func.func) if isinstance(func, functools.partial) else func


def _name(func: RewardFunc) -> str:
    return getattr(_unwrap(func), "__name__", type(_unwrap(func)).__name__)
