"""The metrics of a rollout, under TRL's names."""

import functools
import logging
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from grpokit.metrics.averages import Averages
from grpokit.records import Metrics, ScoredGroup
from grpokit_generation import Sampler

logger = logging.getLogger("grpokit")

_BUILT_IN = re.compile(
    r"loss|grad_norm|learning_rate|epoch|step|num_tokens|step_time|tokens_per_second|reward|reward_std|entropy|kl"
    r"|entropy_coef|(policy|aux)_loss|frac_(reward_zero_std|skipped_steps|left_out)|cispo_clip_ratio|vespo/phi_seq_mean"
    r"|completions/((mean|min|max)_(terminated_)?length|clipped_ratio)|tools/(call|failure)_frequency"
    r"|tools/(timeout_frequency|call_seconds)|episodes/(turns|ended_by/.+)"
    r"|(clip_ratio|sampling|ranks)/.+|profiling/Time taken: .+"
)


def is_built_in(name: str, reward_names: Sequence[str]) -> bool:
    of_rewards = (f"rewards/{reward}/{statistic}" for reward in reward_names for statistic in ("mean", "std"))
    return bool(_BUILT_IN.fullmatch(str(name))) or name in of_rewards


@functools.lru_cache(maxsize=1024)  # so that it warns once
def free_name(name: str, reward_names: tuple[str, ...]) -> str:
    """The name under which a reward function's metric neither mixes with one of the trainer's nor is lost to it."""
    if not is_built_in(name, reward_names):
        return name
    logger.warning("log_metric(%r) names one of the trainer's own metrics, so it is logged as logged/%s.", name, name)
    return f"logged/{name}"


def rollout_metrics(groups: Sequence[ScoredGroup], reward_names: Sequence[str]) -> Metrics:
    """All but `frac_left_out` are of the completions that were kept."""
    members = [member for scored in groups for member in scored.group.kept]
    metrics: Metrics = {"frac_left_out": 1 - len(members) / sum(len(scored.group.members) for scored in groups)}
    if not (groups := [scored for scored in groups if scored.group.kept]):
        return metrics
    lengths = [member.written for member in members]
    terminated = [member.written for member in members if member.completion.finished]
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


def add_sampler_metrics(sampler: Sampler, metrics: Averages) -> None:
    """Of the sampler's last call. `generate` neither speculates nor pre-empts."""
    if sampler.fallback_reason is None:
        metrics.add("sampling/tokens_per_pass", sampler.stats.tokens_per_pass, sampler.stats.steps)
        metrics.add("sampling/preemptions", sampler.stats.preemptions)


def token_count(groups: Sequence[ScoredGroup]) -> int:
    """Prompt and sampled tokens, with each prompt counted once per completion."""
    return sum(len(member.prompt_ids) + member.written for scored in groups for member in scored.group.members)


def _mean_and_std(values: Iterable[float]) -> tuple[float, float]:
    known = np.array([value for value in values if not math.isnan(value)])
    if len(known) == 0:
        return math.nan, math.nan
    if len(known) == 1:
        return float(known[0]), math.nan
    return float(known.mean()), float(known.std(ddof=1))
