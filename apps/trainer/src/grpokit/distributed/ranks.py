"""The ranks of a run, and how they wait for each other.

Every barrier and all-gather here is the same collective on the host. A rank that fails sends its error in one more
all-gather, which the other ranks receive at their next barrier or all-gather. A collective on the device cannot carry
an error, and a failed rank would leave the others hanging in it, so a barrier precedes each device collective.
"""

import functools
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from grpokit.distributed.watch import Watch

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Failure:
    rank: int
    trace: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "_Failure":
        trace = "".join(traceback.format_exception(error)).rstrip()
        with suppress(Exception):
            return cls(rank, trace, pickle.dumps(error))
        return cls(rank, trace, b"")

    def report(self) -> str:
        return f"Rank {self.rank} failed:\n{self.trace}"

    def as_error(self) -> BaseException:
        error: BaseException = RuntimeError(f"Rank {self.rank} failed.")
        with suppress(Exception):  # Not every exception can be built again from its arguments.
            error = pickle.loads(self.pickled)
        error.add_note(f"This error comes from rank {self.rank}:\n{self.trace}")
        return error


class Ranks:
    def __init__(self, timeout: timedelta | None = None) -> None:
        """With a `timeout` for barriers, the ranks of torch's default group. Without one, this process alone."""
        self.group: dist.ProcessGroup | None = None
        self.index = 0
        self.size = 1
        self._watch: Watch | None = None
        if timeout is not None:
            self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
            self.index = dist.get_rank()
            self.size = dist.get_world_size()
            self._watch = Watch()
        self._shared: BaseException | None = None  # the latest error that all ranks have
        self._received: BaseException | None = None  # the latest error that came from another rank
        self.in_lockstep = False

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Each rank's value. Raises the error of a rank that has failed."""
        values = self._exchange(value)
        for found in values:
            if isinstance(found, _Failure):
                self._shared = self._received = found.as_error()
                raise self._shared
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def on_main(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the first rank alone, and give its result to all ranks."""
        with self._sharing_errors():
            result = work() if self.is_main else None
            return self.all_gather(result)[0]  # type: ignore[return-value]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on any rank in this block ends the block on all ranks, and so does a rank's death."""
        watching = self._watch.running() if self._watch else nullcontext()
        with watching, self._sharing_errors():
            yield
            self.barrier()

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """Around a series of collectives. No barrier can interrupt it, so an error in it ends every process."""
        self.in_lockstep = True
        try:
            yield
        except BaseException as error:
            if self._watch and self.size > 1:
                self._watch.abort(_Failure.of(error, self.index).report())
            raise
        finally:
            self.in_lockstep = False

    def all_know(self, error: BaseException) -> bool:
        return self.group is None or error is self._shared

    def was_told(self, error: BaseException) -> bool:
        return error is self._received

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._watch and not self.all_know(error):
                failure = _Failure.of(error, self.index)
                with self._watch.alarm(failure.report()), suppress(RuntimeError):  # A rank may be dead.
                    self._exchange(failure)
                    self._shared = error
            raise

    def _exchange(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, self.group)
            values[self.index] = value
        return values


class GatherOnce:
    """Named all-gathers that happen once, for work that one rank may have to do again while the others go on."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._known: dict[str, list[Any]] = {}

    def all_gather(self, name: str, value: Value) -> list[Value]:
        if name not in self._known or self._ranks.size == 1:
            self._known[name] = self._ranks.all_gather(value)
        return self._known[name]


def ranks_of(args: TrainingArguments) -> Ranks:
    if args.parallel_mode == ParallelMode.DISTRIBUTED:
        return _launched(dist.group.WORLD, args.ddp_timeout)
    return Ranks()


@functools.cache
def _launched(world: object, seconds: int) -> Ranks:
    return Ranks(timedelta(seconds=seconds))
