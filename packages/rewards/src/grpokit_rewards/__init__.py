"""Reward functions, reward models and the calling of both, with TRL's interface."""

from grpokit_rewards.waiting import TimeLimitError, can_interrupt, gather, time_limit

from .accuracy import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from .answers import answer_reward
from .calling import Rewards
from .execution.reward import code_reward, get_code_reward
from .failures import ExitError, exits_as_errors, is_no_bug, is_transient
from .judge import get_judge_reward
from .models import RewardModel
from .shaping import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

__all__ = [
    "ExitError",
    "RewardModel",
    "Rewards",
    "TimeLimitError",
    "accuracy_reward",
    "answer_reward",
    "can_interrupt",
    "code_reward",
    "exits_as_errors",
    "gather",
    "get_code_reward",
    "get_cosine_scaled_reward",
    "get_judge_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "is_no_bug",
    "is_transient",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "time_limit",
]
