"""Say so, once for each cause, when a run cannot learn. Nothing here stops it."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch.optim import Optimizer
from transformers import TrainerState

from grpokit.config import GRPOConfig
from grpokit.distributed.tensors import local
from grpokit.records import ScoredGroup, StepReport

logger = logging.getLogger("grpokit")

_PATIENCE = 3  # steps in a row
# Groups without signal come in runs by chance, so many must pass, and more once the run has had some signal.
_FIRST_GROUPS = 5
_LATER_GROUPS = 64
_COLLAPSED_ENTROPY = 0.01
_LARGE_GAP = 0.15  # between the sampler's and the policy's log-probs; bf16 rounding gives about 0.02
_LEAST_MOVED = 0.1
_SAMPLED_TENSORS = 32
_SAMPLED_ENTRIES = 1024


class Health:
    def __init__(self, args: GRPOConfig, reward_names: Sequence[str], reward_weights: Sequence[float]) -> None:
        self._args = args
        self._names = reward_names
        # By reward function, the values seen so far, until there are two.
        self._values: dict[int, set[float]] = {k: set() for k, weight in enumerate(reward_weights) if weight}
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()
        self._rollouts = 0
        self._groups = 0
        self._zero_advantage_groups = 0  # in a row
        self._movement: _Movement | None = _Movement()

    def check(self, report: StepReport, state: TrainerState, optimizer: Optimizer, zero_gradient: bool) -> None:
        """Call it with the step's gradient in the model."""
        metrics = report.metrics
        if metrics.get("frac_left_out") == 1:  # That has a warning of its own.
            return
        if report.groups:
            self._check_rollout(report.groups)
        if "entropy" not in metrics:
            self._say(
                "empty",
                f"Step {state.global_step + 1} had no token to train on, as all were masked. "
                "Raise max_completion_length, or turn mask_truncated_completions off.",
            )
        elif self._persists("entropy", metrics["entropy"] < _COLLAPSED_ENTROPY):
            self._say(
                "entropy",
                f"Entropy has collapsed to {metrics['entropy']:.2g}, so a group's completions are all alike. Raise "
                "temperature or entropy_coef, or start again from an earlier model with a lower learning_rate.",
            )
        gap = metrics.get("sampling/sampling_logp_difference/mean", 0)
        if self._persists("gap", gap > _LARGE_GAP):
            self._say(
                "gap",
                f"The sampler and the policy disagree, by {gap:.2g} in log-prob per token. A rollout_func must sample "
                "the current weights at the same temperature, or be corrected with use_vllm=True. Without one, try "
                "cache_implementation='dynamic' or fp32.",
            )
        if report.groups and self._persists("unfilled", metrics.get("sampling/missing_groups", 0) > 0):
            self._say(
                "unfilled",
                f"Dynamic sampling cannot fill its rollouts in {self._args.dynamic_sampling_max_rounds} rounds, so "
                "steps go on with fewer groups. Raise dynamic_sampling_max_rounds, or use easier or harder prompts.",
            )
        self._check_weights(report, state, optimizer, zero_gradient)

    def _check_weights(
        self, report: StepReport, state: TrainerState, optimizer: Optimizer, zero_gradient: bool
    ) -> None:
        args = self._args
        has_signal = "entropy" in report.metrics and any(any(scored.advantages) for scored in report.groups)
        if (has_signal or not zero_gradient) and self._persists("zero", zero_gradient):
            self._say(
                "zero",
                "The weights are not moving: rewards differ, but the gradient is zero. Check that completions differ "
                "(temperature), that masks leave some of them (mask_truncated_completions, "
                "vllm_importance_sampling_mode, off_policy_mask_threshold), and that lora_alpha is above 0.",
            )
        if self._movement is None or state.global_step < args.get_warmup_steps(state.max_steps):
            return
        share = self._movement.share(optimizer)
        if share is None:
            return
        self._movement = None
        if share < _LEAST_MOVED:
            fix = "" if args.master_weights else ", or turn master_weights back on"
            self._say(
                "weights",
                f"The weights are not moving: {share:.1%} of those with a gradient changed in {_PATIENCE} steps. "
                f"Raise learning_rate{fix}.",
            )

    def _check_rollout(self, groups: Sequence[ScoredGroup]) -> None:
        finished = any(member.completion.finished for scored in groups for member in scored.group.members)
        if self._persists("truncated", not finished):
            self._say(
                "truncated",
                f"Every completion is cut off at max_completion_length={self._args.max_completion_length}. "
                "Raise it, unless answers fit and the model just never ends them.",
            )
        self._rollouts += 1
        self._groups += len(groups)
        self._check_advantages(groups)
        self._check_constant_rewards(groups)

    def _check_advantages(self, groups: Sequence[ScoredGroup]) -> None:
        all_zero = not any(any(scored.advantages) for scored in groups)
        if all_zero:
            self._zero_advantage_groups += len(groups)
        else:
            self._zero_advantage_groups = 0
        count = self._zero_advantage_groups
        needed = _FIRST_GROUPS if count == self._groups else _LATER_GROUPS
        if self._persists("zero advantage", all_zero) and count >= needed:
            self._say(
                "zero advantage",
                f"Rewards have no variance within any of the last {count} groups, so there is nothing to "
                "learn from. The task may be too hard or too easy: raise num_generations or temperature, or give "
                "partial credit.",
            )

    def _check_constant_rewards(self, groups: Sequence[ScoredGroup]) -> None:
        for k, seen in list(self._values.items()):
            seen.update(row[k] for scored in groups for row in scored.scores if not math.isnan(row[k]))
            if len(seen) > 1:
                del self._values[k]
            elif self._rollouts >= _PATIENCE and self._groups >= _FIRST_GROUPS:
                self._say(
                    f"constant {k}",
                    f"The reward function {self._names[k]!r} is constant: it has returned {next(iter(seen), None)} "
                    "for every completion. Check what it is given with log_completions, or drop it from reward_funcs.",
                )

    def _persists(self, cause: str, present: bool) -> bool:
        if present:
            self._streaks[cause] += 1
        else:
            self._streaks[cause] = 0
        return self._streaks[cause] >= _PATIENCE

    def _say(self, cause: str, message: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            logger.warning(message)


class _Movement:
    """Follows a sample of the weights, or of their master copies, over the first steps that have a gradient."""

    def __init__(self) -> None:
        self._start: torch.Tensor | None = None
        self._had_gradient = torch.zeros((), dtype=torch.bool)
        self._steps = 0

    def share(self, optimizer: Optimizer) -> float | None:
        """Of the entries that had a gradient, the share that has changed. None until enough steps have passed."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        weights = weights[:: math.ceil(len(weights) / _SAMPLED_TENSORS)]
        parts = [_master_parts(weight, optimizer.state.get(weight, {})) for weight in weights]
        values = torch.stack([_sample(tensors) for tensors in zip(*parts, strict=True)])
        if self._start is None:
            self._start = values
        if self._steps >= _PATIENCE:
            return float((values != self._start).any(0)[self._had_gradient].double().mean())
        gradients = _sample([_gradient(weight) for weight in weights])
        if gradients.isfinite().all() and gradients.any():
            self._had_gradient = self._had_gradient | (gradients != 0)
            self._steps += 1
        return None


def _master_parts(weight: torch.Tensor, state: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """A compact master is the weight itself and a remainder."""
    return local(state.get("master_weight", weight)), state.get("master_remainder", _zeros(weight))


def _gradient(weight: torch.Tensor) -> torch.Tensor:
    if weight.grad is not None:
        return local(weight.grad)
    return _zeros(weight)


def _zeros(weight: torch.Tensor) -> torch.Tensor:
    shard = local(weight)
    return shard.new_zeros(()).expand_as(shard)


def _sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = [values.reshape(-1)[:: values.numel() // _SAMPLED_ENTRIES | 1] for values in tensors]
    return torch.cat([part.float() for part in parts]).cpu()
