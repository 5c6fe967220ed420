"""A language-model head as plain data, and how to read one from a model."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from grpokit_loss._errors import UnsupportedError, check_number, check_vector


@dataclass(frozen=True)
class Head:
    """logits = logit_scale * (hidden @ weight.T + bias), then softcap * tanh(logits / softcap)."""

    weight: Tensor  # [V, H]
    bias: Tensor | None = None  # [V]
    softcap: float | None = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.weight, Tensor):
            raise TypeError(f"weight is a {type(self.weight).__name__}. Pass a tensor, or use head_of(model).")
        if self.weight.ndim != 2:
            raise ValueError(f"weight has shape {list(self.weight.shape)}. Pass [vocabulary size, hidden size].")
        if self.bias is not None:
            check_vector("bias", self.bias, len(self.weight), "vocabulary entry")
        if self.softcap is not None:
            check_number("softcap", self.softcap)
        check_number("logit_scale", self.logit_scale)


# One name means different things in different architectures (`logits_scaling` divides, multiplies, or is applied
# before the head), so a setting is trusted only for the model types listed with it.
_SETTINGS = {
    ("final_logit_softcapping", "softcap"): (
        "gemma2 gemma3_text gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text "
        "nanochat vaultgemma"
    ),
    ("logits_soft_cap", "softcap"): "recurrent_gemma",
    ("output_logit_soft_cap", "softcap"): "xlstm",
    ("logit_scale", "multiply"): "cohere cohere2 cohere2_moe",
    ("lm_head_multiplier", "multiply"): "falcon_h1",
    ("logits_scaling", "multiply"): "hyperclovax",
    ("logits_scaling", "divide"): "granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared",
    ("logits_scaling", "before the head"): "minicpm3",
    ("logits_mup_width_multiplier", "before the head"): "inkling inkling_text",
}
_EFFECTS = {(model, name): effect for (name, effect), models in _SETTINGS.items() for model in models.split()}
_ACTS_ON_LOGITS = re.compile(
    r"(?!.*(attn|attention|router))(.*logit.*(scal|cap|mult|clip)|.*scale_logit|(lm_head|output)_mult|unpadded_vocab)"
)


def head_of(model: Any) -> Head:
    """The head of a transformers or PEFT causal language model, sharing its parameters.

    It describes everything from the input of `model.get_output_embeddings()` to the logits, with the adapters that
    are active now. Raises `UnsupportedError` where that is more than a `Head` can express.
    """
    try:
        return _read_head(model)
    except UnsupportedError:
        raise
    except Exception as error:  # Models and configs of unknown kinds fail in any way they like.
        raise UnsupportedError(f"reading the head raised {type(error).__name__}: {error}") from error


def _read_head(model: Any) -> Head:
    linear = _plain_linear(model)
    config = getattr(model, "config", None)
    if config is None:
        return Head(linear.weight, linear.bias)
    model_type = getattr(config, "model_type", "")
    if model_type == "chameleon" or hasattr(model, "final_logits_bias"):
        raise UnsupportedError(f"{type(model).__name__} edits its logits after the head")

    softcap, scale = None, 1.0
    for name, value in _logit_settings(config, len(linear.weight)).items():
        effect = _EFFECTS.get((model_type, name))
        if effect is None:
            raise UnsupportedError(f"it is not known what {name}={value!r} does to the logits of a {model_type} model")
        if effect == "softcap":
            softcap = float(value)
        elif effect != "before the head":
            scale *= value if effect == "multiply" else 1 / value
    return Head(linear.weight, linear.bias, softcap, scale)


def _logit_settings(config: Any, vocab_size: int) -> dict[str, Any]:
    """The settings whose names suggest that they change the logits, less those at a value that changes nothing."""
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
    found = {}
    for name, value in {**vars(config), **vars(text_config)}.items():
        if not _ACTS_ON_LOGITS.match(name) or value is None or value is False:
            continue
        neutral = vocab_size if "vocab" in name else None if value is True or re.search("cap|clip", name) else 1
        if value != neutral:
            found[name] = value
    return found


def _plain_linear(model: Any) -> nn.Linear:
    module = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if module is None:
        raise UnsupportedError(f"{type(model).__name__} has no output embeddings")
    if type(module).__name__ == "ModulesToSaveWrapper":
        _refuse_hooks(module)
        active = module.active_adapters
        saved = not module.disable_adapters and active and all(name in module.modules_to_save for name in active)
        module = module.modules_to_save[active[0]] if saved else module.original_module
    if type(module) is not nn.Linear:
        raise UnsupportedError(f"the head is a {type(module).__module__}.{type(module).__name__}, not a plain Linear")
    _refuse_hooks(module)
    for tensor in (module.weight, module.bias):
        if tensor is not None and (type(tensor) not in (nn.Parameter, Tensor) or not tensor.is_floating_point()):
            raise UnsupportedError(f"the head is quantised or sharded ({type(tensor).__name__} of {tensor.dtype})")
    return module


def _refuse_hooks(module: nn.Module) -> None:
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    if any(hooks) or "forward" in vars(module):
        raise UnsupportedError("the head has hooks or a replaced forward, which the fused head would skip")
