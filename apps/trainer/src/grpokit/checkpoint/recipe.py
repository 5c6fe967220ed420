"""What shapes a run's training besides its schedule, so that a resumed run can say what has changed."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

from peft import PeftModel

from grpokit.build import Plugins
from grpokit.config import GRPOConfig
from grpokit.config.trl_fields import OBJECTIVE_FIELDS
from grpokit.data.streams import preview
from grpokit.model.places import Model
from grpokit.model.reference import checksum_of

_IN_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_SETTINGS = f"""
    {" ".join(_IN_OPTIMIZER)} {" ".join(OBJECTIVE_FIELDS)}
    optim optim_args lr_scheduler_type lr_scheduler_kwargs warmup_steps
    max_grad_norm bf16 fp16 master_weights cast_lm_head_to_fp32 router_aux_loss_coef max_completion_length temperature
    top_p top_k min_p repetition_penalty generation_kwargs chat_template_kwargs max_tool_calling_iterations
    dynamic_sampling dynamic_sampling_max_rounds"""
_ABOUT_AN_ADAPTER = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")
_SAMPLED_ROWS = 64


def recipe_of(args: GRPOConfig, model: Model, plugins: Plugins, dataset: Any) -> dict[str, Any]:
    """In the form that JSON gives back. Functions stand in it by name."""
    values = {name: getattr(args, name) for name in _SETTINGS.split()}
    if not str(getattr(args.lr_scheduler_type, "value", "")).startswith("constant"):
        values |= {"max_steps": args.max_steps, "num_train_epochs": args.num_train_epochs}
    if isinstance(model, PeftModel):
        adapter = model.active_peft_config.to_dict().items()
        values |= {f"the adapter's {name}": value for name, value in adapter if name not in _ABOUT_AN_ADAPTER}
    rows = preview(dataset)
    prompts = [rows[i].get("prompt") for i in range(0, len(rows), math.ceil(len(rows) / _SAMPLED_ROWS) or 1)]
    frozen = (weight for weight in model.parameters() if not weight.requires_grad)
    values |= {
        "reward_funcs": plugins.rewards.names,
        "rollout_func": plugins.rollout_func,
        "policy_loss_func": plugins.objective.policy_loss_func,
        "advantage_func": plugins.advantages.func,
        "the checksum of train_dataset's prompts": zlib.crc32(json.dumps(prompts, default=str).encode()),
        "the checksum of the frozen base model": checksum_of(frozen),
    }
    return dict(json.loads(json.dumps(values, default=_plain, skipkeys=True)))


def differences(saved: Mapping[str, Any], recipe: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {saved[name]!r:.80} and is {value!r:.80}{' (the checkpoint wins)' * (name in _IN_OPTIMIZER)}"
        for name, value in recipe.items()
        if saved.get(name, value) != value
    ]


def _plain(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, set) else getattr(value, "__name__", type(value).__name__)
