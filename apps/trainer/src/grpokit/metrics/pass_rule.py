"""Which reward says that a completion is correct. A total cannot, as format rewards may reach any threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from grpokit.config import GRPOConfig
from grpokit.records import ScoredGroup
from grpokit_rewards import Rewards, accuracy_reward, answer_reward, code_reward, reasoning_accuracy_reward

_OF_CORRECTNESS = (accuracy_reward, answer_reward, code_reward, reasoning_accuracy_reward)
_ROUNDING = 1e-9  # so that weights of 0.6, 0.3 and 0.1 reach 1


@dataclass(frozen=True)
class PassRule:
    name: str  # of the reward, for a sentence
    index: int | None  # among the reward functions; None for their weighted total
    threshold: float
    is_guess: bool = False  # A guessed rule holds only while all scores are between -1 and 1.
    grader: int | None = None  # a reward of correctness, without which no total passes

    def scores(self, group: ScoredGroup) -> Sequence[float]:
        if self.index is None:
            return group.rewards
        return [row[self.index] for row in group.scores]

    def marks(self, group: ScoredGroup) -> list[bool]:
        marks = [score >= self.threshold - _ROUNDING for score in self.scores(group)]
        if self.grader is None:
            return marks
        return [mark and row[self.grader] == 1 for mark, row in zip(marks, group.scores, strict=True)]

    def fits(self, groups: Sequence[ScoredGroup]) -> bool:
        known = (score for group in groups for score in self.scores(group) if not math.isnan(score))
        return not self.is_guess or all(-1 <= score <= 1 for score in known)


def pass_rule(args: GRPOConfig, rewards: Rewards) -> PassRule | None:
    """None if the user must say. Raises if the best checkpoint is chosen by a metric that needs the rule."""
    names = rewards.names
    threshold = 1.0 if args.pass_threshold is None else args.pass_threshold
    if args.pass_reward is not None:
        if args.pass_reward not in names:
            raise ValueError(f"pass_reward={args.pass_reward!r} is not a reward. Use one of: {', '.join(names)}.")
        return PassRule(args.pass_reward, names.index(args.pass_reward), threshold)

    funcs = [getattr(func, "func", func) for func in rewards.funcs]  # through functools.partial
    graders = [index for index, func in enumerate(funcs) if any(func is known for known in _OF_CORRECTNESS)]
    if args.pass_threshold is not None and len(graders) == 1:
        return PassRule(f"{names[graders[0]]} is 1 and its total reward", None, threshold, grader=graders[0])
    if args.pass_threshold is not None:
        return PassRule("its total reward", None, threshold)
    is_needed = any(word in (args.metric_for_best_model or "") for word in ("pass@", "maj@"))
    if len(graders) == 1:
        return PassRule(names[graders[0]], graders[0], threshold)
    # The other built-in rewards, and reward models, judge style.
    is_users = not str(getattr(funcs[0], "__module__", "")).startswith("grpokit_rewards")
    if len(funcs) == 1 and is_users and rewards.weights[0] > 0:
        return PassRule(names[0], 0, threshold, is_guess=not is_needed)
    if is_needed:
        raise ValueError(f"metric_for_best_model={args.metric_for_best_model!r} cannot be measured. {question(names)}")
    return None


def question(reward_names: Sequence[str], prefix: str = "") -> str:
    """A `prefix` of two dashes spells the settings as flags."""
    return (
        f"Say which reward means a correct answer with {prefix}pass_reward ({', '.join(reward_names)}), "
        f"and with {prefix}pass_threshold which score, if not 1."
    )
