"""The metrics of an update, under TRL's names. Means are over the step's trained tokens, whatever its split."""

from collections.abc import Sequence

import numpy as np
import torch

from grpokit.records import Metrics, Row, StepBatch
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
        self.skipped = [batch.rows[i] for i in set(range(len(batch.rows))) - set(order) if batch.counts[i]]
        self.step_tokens, self.step_rows = sum(batch.counts), len(batch.rows)

    def at_all_tokens(self, name: str) -> np.ndarray:
        return torch.cat([getattr(output, name) for output in self._outputs]).float().cpu().numpy().astype(np.float64)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.at_all_tokens(name)[self.trained]

    def row_weights(self, name: str) -> np.ndarray:
        """One value per row that was not skipped. A row with no trained token weighs 1, as an empty product does."""
        return np.append(self[name][self.starts], np.ones(self.step_rows - len(self.starts) - len(self.skipped)))


def update_metrics(batch: StepBatch, outputs: Sequence[LossOutput], objective: Objective) -> Metrics:
    step = _Computed(batch, outputs)
    if not step.step_tokens:
        return {}
    # A skipped row has no forward pass, but the surprisal of sampled tokens is an estimate of their entropy.
    surprisal = -sum(np.array(row.completion.sampler_logprobs)[_written(row)].sum() for row in step.skipped)
    metrics = {"entropy": (step["entropy"].sum() + surprisal) / step.step_tokens}
    if len(step.lengths):
        if objective.beta:
            metrics["kl"] = step["kl"].sum() / step.step_tokens
        metrics |= _term_metrics(step, objective) | _sampler_gap(step) | _correction_metrics(step, objective)
    return {name: float(value) for name, value in metrics.items()}


def _term_metrics(step: _Computed, objective: Objective) -> Metrics:
    if objective.policy_loss_func is not None or objective.loss_type == "sapo":
        return {}
    if objective.loss_type == "vespo":
        return {"vespo/phi_seq_mean": step.row_weights("vespo_weight").mean()}
    low, high = (np.add.reduceat(step[name], step.starts) / step.lengths for name in ("clipped_low", "clipped_high"))
    # A ratio counts once: per token, or per row where the row's tokens share it.
    by_row = objective.importance_sampling_level == "sequence"
    shares = 1 / step.step_rows if by_row else step.lengths / step.step_tokens
    if objective.loss_type == "cispo":
        return {"cispo_clip_ratio": (high * shares).sum()}
    return {
        "clip_ratio/low_mean": (low * shares).sum(),
        "clip_ratio/high_mean": (high * shares).sum(),
        "clip_ratio/region_mean": ((low + high) * shares).sum(),
        "clip_ratio/low_min": 0.0 if step.skipped else low.min(),
        "clip_ratio/high_max": high.max(),
    }


def _sampler_gap(step: _Computed) -> Metrics:
    ends = np.cumsum([len(row.completion.token_ids) for row in step.rows])
    current = np.split(step.at_all_tokens("policy_logprobs"), ends[:-1])
    at_sampling = np.concatenate([row.old_logprobs or now for row, now in zip(step.rows, current, strict=True)])
    gap = np.abs(at_sampling - np.concatenate([row.completion.sampler_logprobs for row in step.rows]))
    gap = gap[step.trained & ~np.isnan(gap)]
    name = "sampling/sampling_logp_difference"
    return {f"{name}/mean": gap.mean(), f"{name}/max": gap.max()} if len(gap) else {}


def _correction_metrics(step: _Computed, objective: Objective) -> Metrics:
    if objective.sampler_correction is None:
        return {}
    read = step.row_weights if objective.sampler_correction.startswith("sequence") else step.__getitem__
    raw, applied = read("sampler_ratio"), read("sampler_weight")
    metrics = {"sampling/frac_modified_importance_sampling_ratio": (raw != applied).mean()}
    for prefix, values in (("", applied), ("raw_", raw)):
        for name in ("min", "mean", "max"):
            metrics[f"sampling/{prefix}importance_sampling_ratio/{name}"] = getattr(values, name)()
    return metrics


def _written(row: Row) -> np.ndarray:
    return np.ones(len(row.completion.token_ids), dtype=bool) if row.mask is None else np.array(row.mask, dtype=bool)
