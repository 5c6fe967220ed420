"""The built-in rewards, where TRL has them: `from trl.rewards import ...` becomes `from grpokit.rewards import ...`."""

from grpokit_rewards import (
    accuracy_reward,
    answer_reward,
    code_reward,
    get_code_reward,
    get_cosine_scaled_reward,
    get_judge_reward,
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    reasoning_accuracy_reward,
    think_format_reward,
)

__all__ = [
    "accuracy_reward",
    "answer_reward",
    "code_reward",
    "get_code_reward",
    "get_cosine_scaled_reward",
    "get_judge_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
