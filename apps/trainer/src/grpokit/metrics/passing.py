"""pass@k and majority vote over an evaluation's groups, with 95% confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, variance

from grpokit.config.settings import reported_ks
from grpokit.metrics.pass_rule import PassRule
from grpokit.records import Metrics, ScoredGroup

ANSWERS = "answer_parsed"  # the `log_extra` column in which a reward gives the answers that it read
_NO_ANSWER = ("", "[unparseable]", "[skipped]", "[timeout]", "[incomplete reasoning]")
_Z = 1.959964


def passing_metrics(groups: Sequence[ScoredGroup], rule: PassRule) -> Metrics:
    """A group that the rule's reward did not apply to does not count, nor does one with a member that was left out.

    In other groups, an unscored completion fails.
    """
    groups = [scored for scored in groups if len(scored.group.kept) == len(scored.group.members)]
    groups = [scored for scored in groups if not all(map(math.isnan, rule.scores(scored)))]
    metrics: Metrics = {"scored_prompts": len(groups)}
    if not groups:
        return metrics
    marks = [rule.marks(scored) for scored in groups]
    size = len(marks[0])
    for k in reported_ks(size):
        metrics |= _with_interval(f"pass@{k}", [pass_at(k, size, sum(group)) for group in marks], size / k)
    if size > 1 and any(ANSWERS in scored.extras for scored in groups):
        votes = [majority(scored.extras.get(ANSWERS, ()), group) for scored, group in zip(groups, marks, strict=True)]
        metrics |= _with_interval(f"maj@{size}", votes, 1)
    return metrics


def pass_at(k: int, size: int, passed: int) -> float:
    """The chance that k of a group's completions hold one that passes (Chen et al., 2021, arXiv:2107.03374)."""
    return 1 - math.comb(size - passed, k) / math.comb(size, k)


def majority(answers: Sequence[object], marks: Sequence[bool]) -> float:
    """The share that pass, among the completions that give the commonest answer, or one of the commonest."""
    voters = defaultdict(list)
    for answer, mark in zip(answers, marks, strict=False):
        if answer is not None and str(answer) not in _NO_ANSWER:
            voters[str(answer)].append(mark)
    most = max(map(len, voters.values()), default=0)
    if not most:
        return 0.0
    return fmean(mark for group in voters.values() if len(group) == most for mark in group)


def interval(shares: Sequence[float], trials: float) -> tuple[float, float]:
    """Wilson's interval for the mean over prompts.

    A prompt's completions are not independent, so it counts as 1 to `trials` trials, by how much the prompts differ.
    """
    mean = fmean(shares)
    count = float(len(shares))
    if count > 1 and 0 < mean < 1:
        # One more prompt of the greatest spread, since a few prompts may agree by chance.
        spread = ((count - 1) * variance(shares) + mean * (1 - mean)) / count
        count *= min(max(mean * (1 - mean) / spread, 1), trials)
    centre = mean + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    low = (centre - reach) / scale if mean > 0 else 0.0
    high = (centre + reach) / scale if mean < 1 else 1.0
    return low, high


def _with_interval(name: str, shares: Sequence[float], trials: float) -> Metrics:
    low, high = interval(shares, trials)
    return {name: fmean(shares), f"{name}/ci_low": low, f"{name}/ci_high": high}
