"""Reward functions, reward models and the calling of both, with TRL's interface."""

from grpokit_rewards.waiting import gather

from .accuracy import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from .answers import answer_reward
from .calling import Rewards
from .execution.reward import code_reward, get_code_reward
from .judge import get_judge_reward
from .models import RewardModel
from .shaping import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

__all__ = [
    "RewardModel",
    "Rewards",
    "accuracy_reward",
    "answer_reward",
    "code_reward",
    "gather",
    "get_code_reward",
    "get_cosine_scaled_reward",
    "get_judge_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
