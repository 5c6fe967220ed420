"""The terms that depend on a whole step's entropy: the top-entropy mask, the bonus and its controller."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from grpokit.config import GRPOConfig
from grpokit.distributed.ranks import GatherOnce
from grpokit.records import Metrics, MicroBatch
from grpokit_loss import LossOutput

FILE_NAME = "entropy_ctrl_state.json"  # with TRL's keys, so that its checkpoints resume too


class EntropyTerms:
    def __init__(self, args: GRPOConfig) -> None:
        self._args = args
        self.has_bonus = bool(args.entropy_coef) or args.use_adaptive_entropy
        self.has_mask = args.top_entropy_quantile < 1
        self.needs_all_rows = self.has_bonus or self.has_mask
        self.coefficient = args.entropy_coef
        self._last_entropy = math.inf

    def with_mask(
        self, batches: Sequence[MicroBatch], entropies: Sequence[Tensor], gathers: GatherOnce
    ) -> Sequence[MicroBatch]:
        """Keep the tokens of highest entropy, among those of all ranks."""
        entropies = [values.cpu().double() for values in entropies]
        own = [values[_acted_on(micro)].numpy() for micro, values in zip(batches, entropies, strict=True)]
        known = np.concatenate([values for theirs in gathers.all_gather("entropies", own) for values in theirs])
        threshold = np.quantile(known, 1 - self._args.top_entropy_quantile) if len(known) else math.inf
        return [
            replace(micro, targets=replace(micro.targets, policy_mask=values >= threshold))
            for micro, values in zip(batches, entropies, strict=True)
        ]

    def with_bonus(self, batches: Sequence[MicroBatch], gathers: GatherOnce) -> Sequence[MicroBatch]:
        """Spread the bonus over the tokens of all ranks."""
        if not self.coefficient or (self._args.use_adaptive_entropy and not self._is_low(self._last_entropy)):
            return batches
        own = sum(int(_acted_on(micro).sum()) for micro in batches)
        tokens = sum(gathers.all_gather("bonus tokens", own))
        bonus = self.coefficient / max(1, tokens)
        return [replace(micro, targets=replace(micro.targets, entropy_bonus=bonus)) for micro in batches]

    def totals(self, batches: Sequence[MicroBatch], outputs: Sequence[LossOutput]) -> np.ndarray:
        """This rank's part of the loss before the bonus, of the entropy, and of the tokens that the bonus acts on."""
        totals = np.zeros(3)
        if not self.has_bonus:
            return totals
        for micro, output in zip(batches, outputs, strict=True):
            entropy = output.entropy.cpu()[_acted_on(micro)].double()
            total = float(entropy.sum())
            totals += float(output.loss) + micro.targets.entropy_bonus * total, total, len(entropy)
        return totals

    def close_step(self, totals: Sequence[np.ndarray], training: bool) -> Metrics:
        """Steer the next step's coefficient by all ranks' totals, and return this one's metrics."""
        if not self.has_bonus:
            return {}
        policy_loss, entropy, tokens = np.sum(totals, 0).tolist()
        metrics = {"policy_loss": policy_loss}
        if training:
            if self._args.use_adaptive_entropy and tokens:
                self._steer(entropy / tokens)
            metrics["entropy_coef"] = self.coefficient
        return metrics

    def save(self, folder: Path) -> None:
        if self._args.use_adaptive_entropy:
            last = self._last_entropy if math.isfinite(self._last_entropy) else None
            (folder / FILE_NAME).write_text(json.dumps({"entropy_coef": self.coefficient, "last_world_entropy": last}))

    def load(self, folder: Path) -> None:
        if not self._args.use_adaptive_entropy:
            return
        try:
            state = json.loads((folder / FILE_NAME).read_text())
            last = state["last_world_entropy"]
            self.coefficient = float(state["entropy_coef"])
            self._last_entropy = math.inf if last is None else float(last)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"use_adaptive_entropy needs {folder / FILE_NAME}, which is missing or damaged ({error!r}). "
                "Resume from another checkpoint, or with the first run's settings."
            ) from error

    def _steer(self, entropy: float) -> None:
        if not math.isfinite(entropy):
            return
        args = self._args
        self._last_entropy = entropy
        if self._is_low(entropy):
            self.coefficient = min(self.coefficient + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            self.coefficient = max(self.coefficient - args.entropy_coef_delta, args.entropy_coef_min)

    def _is_low(self, entropy: float) -> bool:
        return entropy <= self._args.entropy_target


def _acted_on(micro: MicroBatch) -> Tensor:
    chosen = torch.ones(len(micro.targets.token_ids), dtype=torch.bool)
    for mask in (micro.targets.mask, micro.targets.policy_mask):
        if mask is not None:
            chosen &= mask.cpu()
    return chosen
