"""Sample a group of completions for each prompt, with the weights that are being trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

from grpokit.distributed.ddp import Replicas
from grpokit.metrics.averages import Averages
from grpokit.model.policy import Policy
from grpokit.records import Group, Prompt, Span
from grpokit.rollout.sources import GroupQueue, RankSource
from grpokit_checkpointing import suspend_checkpointing
from grpokit_generation import Sampler


@dataclass(frozen=True, kw_only=True)
class GroupSampler:
    source: RankSource  # single turns, an agent's episodes or the user's rollout_func
    engine: Sampler  # what the first two decode with
    foreign: bool  # whether the source is a rollout_func
    group_size: int
    policy: Policy
    weights: Replicas
    span: Span

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Hold this around sampling, and around rewards, which may run the model too."""
        with ExitStack() as stack:
            if self.weights.sharded:
                with self.span("gather"):
                    stack.enter_context(self.weights.gathered())
            yield

    @contextmanager
    def once_decoding(self, start: Callable[[], None]) -> Iterator[None]:
        """Call `start` as soon as the host is idle, which on the engine is after the prefill, and again at the end."""
        if self.foreign:
            start()
        before, steps = self.engine.on_step, count()

        def on_step() -> None:
            if next(steps) == 1:  # The first call comes ahead of the prefill.
                start()
            if before:
                before()

        self.engine.on_step = on_step
        try:
            yield
        finally:
            self.engine.on_step = before
        start()

    def sample(self, prompts: Sequence[Prompt], metrics: Averages, queue: GroupQueue | None) -> list[Group]:
        """This rank's share of the groups. Those that end early also go to `queue` at once."""
        with self.span("rollout"), suspend_checkpointing(self.policy.model), self.policy.kernels.active():
            return self.source.sample(prompts, self.group_size, metrics, queue)
