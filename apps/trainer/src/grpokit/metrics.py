"""The logged metrics, under TRL's names."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from grpokit.records import Metrics, ScoredGroup, StepBatch
from grpokit_loss import LossOutput


class Averages:
    """Means of the values added since the last `take`, skipping NaN."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, value: float) -> None:
        if not math.isnan(value):
            self._values[name].append(float(value))

    def update(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.add(name, value)

    def take(self) -> Metrics:
        means = {name: sum(values) / len(values) for name, values in self._values.items()}
        self._values.clear()
        return means


def rollout_metrics(groups: Sequence[ScoredGroup], reward_names: Sequence[str]) -> Metrics:
    members = [member for scored in groups for member in scored.group.members]
    lengths = [member.written for member in members]
    terminated = [member.written for member in members if member.completion.finished]
    metrics: Metrics = {}
    metrics["reward"], metrics["reward_std"] = _mean_and_std(reward for scored in groups for reward in scored.rewards)
    metrics["frac_reward_zero_std"] = sum(scored.zero_variance for scored in groups) / len(groups)
    for k, name in enumerate(reward_names):
        scores = (row[k] for scored in groups for row in scored.scores)
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(scores)
    for name, values in (("length", lengths), ("terminated_length", terminated or [0])):
        metrics[f"completions/mean_{name}"] = sum(values) / len(values)
        metrics[f"completions/min_{name}"] = min(values)
        metrics[f"completions/max_{name}"] = max(values)
    metrics["completions/clipped_ratio"] = 1 - len(terminated) / len(lengths)
    return metrics


def token_count(groups: Sequence[ScoredGroup]) -> int:
    """Prompt and completion tokens, with each prompt counted once per completion."""
    return sum(len(row.prompt_ids) + len(row.completion.token_ids) for scored in groups for row in scored.rows())


def update_metrics(batch: StepBatch, outputs: Sequence[LossOutput]) -> Metrics:
    """Means over the step's trained tokens."""
    trained = [row for row, flag in zip(batch.rows, batch.trained, strict=True) if flag]
    computed = [i for micro in batch.micro_batches for i in micro.rows]
    if not trained:
        return {}
    rows = [batch.rows[i] for i in computed]
    skipped = [batch.rows[i] for i in set(range(len(batch.rows))) - set(computed) if batch.trained[i]]
    lengths = np.array([len(row.completion.token_ids) for row in rows])
    tokens = sum(len(row.completion.token_ids) for row in trained)

    def gather(name: str) -> np.ndarray:
        return torch.cat([getattr(output, name) for output in outputs]).float().cpu().numpy().astype(np.float64)

    # A skipped row has no forward pass, but the surprisal of sampled tokens is an estimate of their entropy.
    surprisal = -sum(sum(row.completion.sampler_logprobs) for row in skipped)
    metrics = {"entropy": (gather("entropy").sum() + surprisal) / tokens}
    if outputs[0].kl is not None:
        metrics["kl"] = gather("kl").sum() / tokens

    low, high = (
        np.add.reduceat(gather(name), np.cumsum(lengths) - lengths) for name in ("clipped_low", "clipped_high")
    )
    metrics["clip_ratio/low_mean"] = low.sum() / tokens
    metrics["clip_ratio/high_mean"] = high.sum() / tokens
    metrics["clip_ratio/region_mean"] = (low.sum() + high.sum()) / tokens
    metrics["clip_ratio/low_min"] = 0.0 if skipped else (low / lengths).min()
    metrics["clip_ratio/high_max"] = (high / lengths).max()

    current = np.split(gather("policy_logprobs"), np.cumsum(lengths)[:-1])
    at_sampling = np.concatenate([row.old_logprobs or now for row, now in zip(rows, current, strict=True)])
    gap = np.abs(at_sampling - np.concatenate([row.completion.sampler_logprobs for row in rows]))
    metrics["sampling/sampling_logp_difference/mean"] = gap.mean()
    metrics["sampling/sampling_logp_difference/max"] = gap.max()
    return {name: float(value) for name, value in metrics.items()}


def _mean_and_std(values: Iterable[float]) -> tuple[float, float]:
    known = np.array([value for value in values if not math.isnan(value)])
    return float(known.mean()) if len(known) else math.nan, float(known.std(ddof=1)) if len(known) > 1 else math.nan
