"""The metrics of an evaluation, and what `compute_metrics` is given."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from transformers import EvalPrediction

from grpokit.config import GRPOConfig
from grpokit.metrics.averages import Averages
from grpokit.metrics.pass_rule import pass_rule, question
from grpokit.metrics.passing import passing_metrics
from grpokit.metrics.rollout import rollout_metrics
from grpokit.records import Metrics, ScoredGroup, StepReport
from grpokit_rewards import Rewards

logger = logging.getLogger("grpokit")


class EvalSamples(EvalPrediction):
    """P prompts with G completions each. The first three names are transformers'."""

    def __init__(self, groups: Sequence[ScoredGroup], reward_names: Sequence[str]) -> None:
        prompts = [scored.group.prompt for scored in groups]
        texts: Any = [list(scored.texts) for scored in groups]
        solutions: Any = [prompt.columns.get("solution") for prompt in prompts]
        super().__init__(texts, solutions)  # `predictions` [P, G] and `label_ids` [P]
        self.inputs: Any = [prompt.content for prompt in prompts]  # [P]
        self.columns = [dict(prompt.columns) for prompt in prompts]  # [P], the rest of each row
        self.rewards = np.array([scored.rewards for scored in groups])  # [P, G]
        scores = np.array([scored.scores for scored in groups])
        self.scores = {name: scores[..., k] for k, name in enumerate(reward_names)}  # [P, G] each, unweighted
        self.extras = [dict(scored.extras) for scored in groups]  # [P], of columns [G] from `log_extra`


ComputeMetrics = Callable[[EvalSamples], Mapping[str, float]]


class Evaluator:
    def __init__(self, args: GRPOConfig, rewards: Rewards) -> None:
        self.rule = pass_rule(args, rewards)
        self._names = rewards.names
        self._has_asked = False
        self._args = args

    def metrics(self, reports: Sequence[StepReport], compute_metrics: ComputeMetrics | None) -> Metrics:
        """Reward and length statistics over all groups, and the other metrics as means weighted by batch size."""
        groups = [scored for report in reports for scored in report.groups]
        means = Averages()
        for report in reports:
            kept = sum(bool(scored.group.kept) for scored in report.groups)
            means.update({**report.metrics, "loss": report.loss}, kept)
        metrics = rollout_metrics(groups, self._names) | self._passing(groups)
        metrics |= {name: value for name, value in means.take().items() if name not in metrics}
        if compute_metrics is not None:
            metrics |= _checked(compute_metrics(EvalSamples(groups, self._names)))
        return {name: value for name, value in metrics.items() if not np.isnan(value)}

    def named(self, metrics: Metrics, prefix: str) -> Metrics:
        """If an outage took the metric that chooses the best model, it is NaN, which is never the best."""
        named = {f"{prefix}_{name}": value for name, value in metrics.items()}
        deciding = f"eval_{(self._args.metric_for_best_model or '').removeprefix('eval_')}"
        if self._args.metric_for_best_model and metrics["frac_left_out"] and deciding.startswith(f"{prefix}_"):
            named.setdefault(deciding, np.nan)
        return named

    def _passing(self, groups: Sequence[ScoredGroup]) -> Metrics:
        if self.rule and self.rule.fits(groups):
            return passing_metrics(groups, self.rule)
        if not self._has_asked:
            self._has_asked = True
            logger.warning("No pass@k is reported. %s", question(self._names))
        return {"scored_prompts": sum(not np.isnan(scored.rewards).all() for scored in groups)}


def _checked(computed: Mapping[str, float]) -> Metrics:
    try:
        return {name.removeprefix("eval_"): float(value) for name, value in computed.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(f"compute_metrics returned {computed!r:.100}. Return a dict of numbers by name.") from error
