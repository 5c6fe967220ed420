"""Which prompts and rows each optimizer step trains on.

All of it follows from the step number and the seed, with no running generator, so a resumed run sees what an unbroken
one would. Only dynamic sampling, which takes more prompts than are scheduled, has to store its place.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np
import torch

from grpokit.config import GRPOConfig
from grpokit.config.settings import data_seed


@dataclass(frozen=True, slots=True)
class Share:
    """The rows of one rollout that one optimizer step trains on."""

    epoch: int
    rollout: int  # counted within the epoch
    places: range  # of its prompts in the run, as scheduled
    rows: tuple[int, ...]  # positions in the rollout, in group order; repeated when a step holds several iterations
    outlives_step: bool  # whether a later step also trains on this rollout


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A batch is `rows_per_batch` completions, as the Trainer counts them. The update cuts its own micro-batches.

    A rollout fills `batches_per_rollout` batches, `iterations` times over, and a step takes `batches_per_step` of them.
    An epoch's last rollout and last step may be short, so that no prompt is dropped.
    """

    prompts: int
    group_size: int
    rows_per_batch: int
    batches_per_rollout: int
    batches_per_step: int
    iterations: int
    seed: int
    data_seed: int
    shuffle: bool
    processes: int = 1  # A batch's rows are those of all processes.
    streamed: bool = False  # A stream is read in order, and shuffles itself.

    @property
    def prompts_per_rollout(self) -> int:
        return self.rows_per_batch * self.batches_per_rollout // self.group_size

    @property
    def batches_per_epoch(self) -> int:
        return _ceil_div(self.prompts * self.group_size, self.rows_per_batch) * self.iterations

    @property
    def steps_per_epoch(self) -> int:
        return _ceil_div(self.batches_per_epoch, self.batches_per_step)

    def shares(self, step: int) -> list[Share]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = step_in_epoch * self.batches_per_step
        end = min(first + self.batches_per_step, self.batches_per_epoch)
        stride = self.batches_per_rollout * self.iterations
        return [
            Share(
                epoch,
                rollout,
                places=self.places(epoch, rollout),
                rows=tuple(row for batch in batches for row in self._rows(rollout, batch - rollout * stride)),
                outlives_step=min((rollout + 1) * stride, self.batches_per_epoch) > end,
            )
            for rollout, batches in groupby(range(first, end), key=lambda batch: batch // stride)
        ]

    def places(self, epoch: int, rollout: int) -> range:
        """A rollout's places in the run's sequence of prompts, which is all epochs end to end."""
        positions = self._positions(rollout)
        before = epoch * self.prompts
        return range(before + positions.start, before + positions.stop)

    def draw(self, places: Iterable[int]) -> list[tuple[int, int]]:
        """The dataset row and the sampling seed of the prompt at each of these places."""
        draws = []
        for place in places:
            if self.streamed:
                draws.append((place, derive_seed(self.seed, 1, place)))
                continue
            epoch, position = divmod(place, self.prompts)
            row = position
            if self.shuffle:
                row = int(_shuffled(self.prompts, self.data_seed + epoch)[position])
            draws.append((row, derive_seed(self.seed, epoch + 1, position)))
        return draws

    def _positions(self, rollout: int) -> range:
        return range(rollout * self.prompts_per_rollout, min((rollout + 1) * self.prompts_per_rollout, self.prompts))

    def _rows(self, rollout: int, batch: int) -> range:
        total = len(self._positions(rollout)) * self.group_size
        first = batch % _ceil_div(total, self.rows_per_batch) * self.rows_per_batch
        return range(first, min(first + self.rows_per_batch, total))


def schedule_of(args: GRPOConfig, prompts: int | None) -> Schedule:
    """`prompts` is None for a stream, which counts as one epoch that is just long enough."""
    assert args.steps_per_generation is not None
    rows_per_batch = args.per_device_train_batch_size * args.world_size
    streamed = prompts is None
    if prompts is None:
        if args.max_steps <= 0:
            raise ValueError("A streaming train_dataset has no length to count epochs by. Set max_steps.")
        batches = args.max_steps * args.gradient_accumulation_steps
        rollouts = _ceil_div(batches, args.steps_per_generation * args.num_iterations)
        prompts = rollouts * args.steps_per_generation * rows_per_batch // args.num_generations
    return Schedule(
        prompts=prompts,
        group_size=args.num_generations,
        rows_per_batch=rows_per_batch,
        processes=args.world_size,
        batches_per_rollout=args.steps_per_generation,
        batches_per_step=args.gradient_accumulation_steps,
        iterations=args.num_iterations,
        seed=args.seed,
        data_seed=data_seed(args),
        shuffle=args.shuffle_dataset,
        streamed=streamed,
    )


def derive_seed(seed: int, stream: int, position: int) -> int:
    """An independent 63-bit seed. Stream 0 is evaluation, and stream e + 1 is epoch e."""
    return int(np.random.SeedSequence([seed, stream, position]).generate_state(1, np.uint64)[0]) >> 1


@lru_cache(maxsize=1)
def _shuffled(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
