"""The attributes of TRL's trainer that scripts and callbacks read. Changing one is an error, as it would do nothing."""

from functools import cached_property
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from grpokit.config import GRPOConfig, trl_fields
from grpokit.model.places import Model
from grpokit.plugins import Plugins
from grpokit.step import Algorithm

_FIXED = "is fixed once the trainer is built. Set it in GRPOConfig, or vary a reward by its trainer_state."


class TrlValues:
    """Those that are not simply the setting of the same name."""

    def __init__(self, model: Model, args: GRPOConfig, plugins: Plugins, algorithm: Algorithm) -> None:
        self._model, self._plugins, self._algorithm = model, plugins, algorithm
        self.aux_loss_enabled = bool(algorithm.updater.policy.router_coefficient)
        self.eos_token_ids = list(algorithm.sampler.engine.config.stop_token_ids)
        self.epsilon_low = args.epsilon
        self.reward_funcs = list(plugins.rewards.funcs)
        self.reward_func_names = list(plugins.rewards.names)
        self.reward_processing_classes = [getattr(func, "tokenizer", None) for func in plugins.rewards.funcs]
        self.reward_weights = tuple(plugins.rewards.weights)

    @property
    def entropy_coef(self) -> float:
        return self._algorithm.updater.entropy.coefficient

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return self._algorithm.sampler.engine.config.to_generation_config()

    @cached_property
    def ref_model(self) -> Model | None:
        """None without a KL term, under an adapter as in TRL, and for sharded weights."""
        updater = self._algorithm.updater
        if updater.reference is None or isinstance(self._model, PeftModel) or updater.weights.sharded:
            return None
        return updater.reference.as_model(self._model)

    def check_unchanged(self) -> None:
        rewards = self._plugins.rewards
        originals: dict[str, object] = {"reward_funcs": list(rewards.funcs), "reward_func_names": rewards.names}
        if "generation_config" in vars(self):
            originals["generation_config"] = self._algorithm.sampler.engine.config.to_generation_config()
        for name, original in originals.items():
            if getattr(self, name) != original:
                raise ValueError(f"trainer.{name} has been edited, but it {_FIXED}")


class _Attribute:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, trainer: Any, owner: type) -> Any:
        if trainer is None:
            return self
        return getattr(trainer._trl if self._name in _COMPUTED else trainer.args, self._name)

    def __set__(self, trainer: Any, value: object) -> None:
        raise AttributeError(f"{self._name} {_FIXED}")


_SAMPLING_AND_LOGGING = """
    chat_template_kwargs generation_kwargs log_completions log_unique_prompts max_completion_length
    max_tool_calling_iterations min_p num_completions_to_print num_generations num_generations_eval num_iterations
    repetition_penalty router_aux_loss_coef shuffle_dataset temperature top_k top_p""".split()  # noqa: SIM905
_COMPUTED = (
    "aux_loss_enabled",
    "entropy_coef",
    "eos_token_ids",
    "epsilon_low",
    "generation_config",
    "ref_model",
    "reward_func_names",
    "reward_funcs",
    "reward_processing_classes",
    "reward_weights",
)


def add_trl_attributes(trainer_class: type) -> None:
    for name in (*trl_fields.OBJECTIVE_FIELDS, *_SAMPLING_AND_LOGGING, *_COMPUTED):
        setattr(trainer_class, name, _Attribute(name))
