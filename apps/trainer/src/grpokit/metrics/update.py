"""The metrics of an update, under TRL's names. Means are over the step's trained tokens, whatever its split.

Each rank weighs its own values by what they are means of, so that the merged ones equal those of one process.
"""

from collections.abc import Sequence

import numpy as np
import torch

from grpokit.metrics.averages import Averages
from grpokit.records import Row, StepBatch
from grpokit_loss import LossOutput, Objective


class _Computed:
    """The outputs of a step's computed rows, at their trained tokens."""

    def __init__(self, batch: StepBatch, outputs: Sequence[LossOutput]) -> None:
        self._outputs = outputs
        order = [i for micro in batch.micro_batches for i in micro.rows]
        self.rows = [batch.rows[i] for i in order]
        self.trained = np.concatenate([_written(batch.rows[i]) & bool(batch.counts[i]) for i in order])
        self.lengths = np.array([batch.counts[i] for i in order if batch.counts[i]])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.skipped = [batch.rows[i] for i in set(batch.own) - set(order) if batch.counts[i]]
        self.sampler_logprobs = np.concatenate([row.completion.sampler_logprobs for row in self.rows])
        self.step_tokens = sum(batch.counts[i] for i in batch.own)
        self.step_rows = len(batch.own)

    def at_all_tokens(self, name: str) -> np.ndarray:
        return torch.cat([getattr(output, name) for output in self._outputs]).float().cpu().numpy().astype(np.float64)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.at_all_tokens(name)[self.trained]

    def row_weights(self, name: str) -> np.ndarray:
        """One value per row that was not skipped. A row with no trained token weighs 1, as an empty product does."""
        return np.append(self[name][self.starts], np.ones(self.step_rows - len(self.starts) - len(self.skipped)))


def update_metrics(batch: StepBatch, outputs: Sequence[LossOutput], objective: Objective) -> Averages:
    metrics = Averages()
    if not any(batch.counts[i] for i in batch.own):
        return metrics
    step = _Computed(batch, outputs)
    # A skipped row has no forward pass, but the surprisal of sampled tokens is an estimate of their entropy.
    surprisal = -sum(np.array(row.completion.sampler_logprobs)[_written(row)].sum() for row in step.skipped)
    metrics.add("entropy", (step["entropy"].sum() + surprisal) / step.step_tokens, step.step_tokens)
    if len(step.lengths):
        if objective.beta:
            metrics.add("kl", step["kl"].sum() / step.step_tokens, step.step_tokens)
        _add_terms(metrics, step, objective)
        _add_sampler_gap(metrics, step)
        _add_correction(metrics, step, objective)
    return metrics


def _add_terms(metrics: Averages, step: _Computed, objective: Objective) -> None:
    if objective.policy_loss_func is not None or objective.loss_type == "sapo":
        return
    if objective.loss_type == "vespo":
        weights = step.row_weights("vespo_weight")
        metrics.add("vespo/phi_seq_mean", weights.mean(), len(weights))
        return
    low, high = (np.add.reduceat(step[name], step.starts) / step.lengths for name in ("clipped_low", "clipped_high"))
    # A ratio counts once: per token, or per row where the row's tokens share it.
    sizes: np.ndarray | int
    if objective.importance_sampling_level == "sequence":
        sizes = 1
        total = step.step_rows
    else:
        sizes = step.lengths
        total = step.step_tokens
    if objective.loss_type == "cispo":
        metrics.add("cispo_clip_ratio", (high * sizes).sum() / total, total)
        return
    for name, shares in (("low", low), ("high", high), ("region", low + high)):
        metrics.add(f"clip_ratio/{name}_mean", (shares * sizes).sum() / total, total)
    metrics.add("clip_ratio/low_min", 0.0 if step.skipped else low.min())
    metrics.add("clip_ratio/high_max", high.max())


def _add_sampler_gap(metrics: Averages, step: _Computed) -> None:
    ends = np.cumsum([len(row.completion.token_ids) for row in step.rows])
    current = np.split(step.at_all_tokens("policy_logprobs"), ends[:-1])
    at_sampling = np.concatenate([row.old_logprobs or now for row, now in zip(step.rows, current, strict=True)])
    gap = np.abs(at_sampling - step.sampler_logprobs)
    gap = gap[step.trained & ~np.isnan(gap)]
    if len(gap):
        metrics.add("sampling/sampling_logp_difference/mean", gap.mean(), len(gap))
        metrics.add("sampling/sampling_logp_difference/max", gap.max())


def _add_correction(metrics: Averages, step: _Computed, objective: Objective) -> None:
    if objective.sampler_correction is None:
        return
    if objective.sampler_correction.startswith("sequence"):
        raw = step.row_weights("sampler_ratio")
        applied = step.row_weights("sampler_weight")
    else:
        raw = step["sampler_ratio"]
        applied = step["sampler_weight"]
    metrics.add("sampling/frac_modified_importance_sampling_ratio", (raw != applied).mean(), len(raw))
    for prefix, values in (("", applied), ("raw_", raw)):
        metrics.add(f"sampling/{prefix}importance_sampling_ratio/mean", values.mean(), len(values))
        metrics.add(f"sampling/{prefix}importance_sampling_ratio/min", values.min())
        metrics.add(f"sampling/{prefix}importance_sampling_ratio/max", values.max())


def _written(row: Row) -> np.ndarray:
    if row.mask is None:
        return np.ones(len(row.completion.token_ids), dtype=bool)
    return np.array(row.mask, dtype=bool)
