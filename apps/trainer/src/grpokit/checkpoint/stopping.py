"""Stop a run only where its last finished step can still be saved."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from grpokit.checkpoint.signals import StopSignals
from grpokit.distributed.ranks import Ranks


class Stopper:
    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self.between_steps = True  # whether weights, optimizer and progress all belong to one finished step
        self._ranks = ranks
        self._device = device
        self._signals = StopSignals()
        self._training = False
        self._may_stop = False

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around `train`. Outside it, signals act as they always do."""
        self._training, self.between_steps = True, False
        try:
            with self._signals.installed():
                yield
        finally:
            self._training = False

    @contextmanager
    def stoppable(self, *, is_step: bool) -> Iterator[None]:
        """Around a step's gradient, or an evaluation. Only a step that completes moves the global random states."""
        generators = _Generators(self._device)
        completed_step = False
        self._may_stop = self._training
        try:
            self.stop_if_asked()
            yield
            completed_step = is_step
        finally:
            self._may_stop = False
            if completed_step:
                self.between_steps = False
            else:
                generators.restore()

    @contextmanager
    def stop_point(self, *, anywhere: bool) -> Iterator[None]:
        """A signal takes effect at the start of this block, or anywhere in it."""
        self.stop_if_asked()
        if self._may_stop and anywhere:
            with self._signals.at_once():
                yield
        else:
            yield

    def stop_if_asked(self) -> None:
        if self._may_stop and not self._ranks.in_lockstep:
            self._signals.check()

    def raise_pending_signal(self) -> None:
        self._signals.check()

    def can_save(self, error: BaseException, step: int) -> bool:
        """Whether all ranks still hold this finished step, after the error that ended the run."""
        if not self._ranks.all_know(error):
            return False
        # Diverged weights are not worth keeping, and a second Ctrl-C may have struck anywhere.
        struck = isinstance(error, KeyboardInterrupt) and error is not self._signals.requested
        unsound = isinstance(error, FloatingPointError) or (struck and not self._ranks.was_told(error))
        held = step if self.between_steps and not unsound else 0
        return set(self._ranks.all_gather(held)) == {step} and step > 0


class _Generators:
    """The global random states, which the user's rewards and rollouts may draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)
