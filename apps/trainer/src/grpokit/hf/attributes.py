"""The settings that TRL's trainer repeats as attributes. They can be read here, and changing one is an error."""

from functools import cached_property
from typing import Any, TypeVar

from transformers import GenerationConfig

from grpokit.config import GRPOConfig
from grpokit.config.trl_fields import OBJECTIVE_FIELDS
from grpokit_generation import SamplingConfig
from grpokit_rewards import Rewards

Class = TypeVar("Class", bound=type)

_NAMES = f"""
    {" ".join(OBJECTIVE_FIELDS)}
    epsilon_low reward_funcs reward_func_names ref_model generation_config generation_kwargs
    num_generations num_generations_eval num_iterations max_completion_length max_tool_calling_iterations temperature
    top_p top_k min_p repetition_penalty chat_template_kwargs shuffle_dataset router_aux_loss_coef"""
_FIXED = "is fixed once the trainer is built. Set it in GRPOConfig, or vary a reward by its trainer_state."


class Mirrors:
    def __init__(self, args: GRPOConfig, rewards: Rewards, sampling: SamplingConfig) -> None:
        self._args, self._sampling = args, sampling
        self.reward_funcs, self.reward_func_names = rewards.funcs, tuple(rewards.names)
        self.reward_weights = tuple(rewards.weights)
        self.epsilon_low, self.ref_model = args.epsilon, None  # The reference is a set of weights, not a model.

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return self._sampling.to_generation_config()

    def read(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self._args, name)

    def check(self) -> None:
        if "generation_config" in vars(self) and self.generation_config != self._sampling.to_generation_config():
            raise ValueError(f"trainer.generation_config has been edited, but it {_FIXED}")


def with_mirrors(trainer_class: Class) -> Class:
    for name in _NAMES.split():
        setattr(trainer_class, name, _mirror(name))
    return trainer_class


def _mirror(name: str) -> property:
    def refuse(trainer: Any, value: object) -> None:
        raise AttributeError(f"{name} {_FIXED}")

    return property(lambda trainer: trainer._mirrors.read(name), refuse)
