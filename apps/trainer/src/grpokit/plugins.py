"""The user's own code: rewards, tools, environments, and functions that replace a stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpokit.rollout.agents import Agent
from grpokit.scoring.advantages import AdvantageRule
from grpokit_loss import Objective
from grpokit_rewards import Rewards


@dataclass(frozen=True, kw_only=True)
class Plugins:
    rewards: Rewards
    agent: Agent | None
    rollout_func: Callable[[list[Any]], Any] | None
    objective: Objective
    advantages: AdvantageRule

    def names(self) -> dict[str, object]:
        """What a resumed run compares with the first."""
        return {
            "reward_funcs": self.rewards.names,
            "rollout_func": self.rollout_func,
            "policy_loss_func": self.objective.policy_loss_func,
            "advantage_func": self.advantages.func,
        }
