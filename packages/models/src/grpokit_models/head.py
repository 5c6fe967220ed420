"""Reading a language-model head: its linear layer, and what the model does to the logits after it."""

import re
from typing import Any

from torch import Tensor, nn

from grpokit_models.errors import UnsupportedError
from grpokit_models.families.heads_only import EDITS_ITS_LOGITS
from grpokit_models.family import LogitEffect
from grpokit_models.registry import FAMILIES, HEADS_ONLY, WRAPPERS
from grpokit_models.spec import LinearHead, UnknownHead
from grpokit_models.stock import is_altered

_ACTS_ON_LOGITS = re.compile(
    r"(?!.*(attn|attention|router))(.*logit.*(scal|cap|mult|clip)|.*scale_logit|(lm_head|output)_mult|unpadded_vocab)"
)


def read_head(model: nn.Module) -> tuple[nn.Linear, LinearHead]:
    """All that lies between the input of `model.get_output_embeddings()` and the logits, with the active adapters.

    Raises `UnsupportedError` where that is more than a linear layer, a scale and a soft-cap.
    """
    linear = _output_embedding(model)
    config = getattr(model, "config", None)
    if config is None:
        return linear, LinearHead()
    if hasattr(model, "final_logits_bias"):
        raise UnsupportedError(f"{type(model).__name__} edits its logits after the head")
    head = describe_head(config, len(linear.weight))
    if isinstance(head, UnknownHead):
        raise UnsupportedError(head.reason)
    return linear, head


def describe_head(config: Any, vocab_size: int | None) -> LinearHead | UnknownHead:
    """A config with no setting for the logits has a plain head, whatever its family."""
    model_type = getattr(config, "model_type", "")
    if model_type in EDITS_ITS_LOGITS:
        return UnknownHead(f"a {model_type} model edits its logits after the head")
    entry = FAMILIES.get(model_type) or WRAPPERS.get(model_type) or HEADS_ONLY.get(model_type)
    effects = entry.logits if entry else {}
    scale, softcap = 1.0, None
    for name, value in _logit_settings(config, vocab_size).items():
        match effects.get(name):
            case LogitEffect.MULTIPLY:
                scale *= value
            case LogitEffect.DIVIDE:
                scale /= value
            case LogitEffect.SOFTCAP:
                softcap = float(value)
            case None:
                return UnknownHead(f"it is not known what {name}={value!r} does to the logits of a {model_type} model")
    return LinearHead(scale, softcap)


def _logit_settings(config: Any, vocab_size: int | None) -> dict[str, Any]:
    """The settings whose names suggest that they change the logits, less those at a value that changes nothing."""
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
    settings = {**vars(config), **vars(text_config)}
    return {
        name: value
        for name, value in settings.items()
        if _ACTS_ON_LOGITS.match(name) and not _changes_nothing(name, value, vocab_size)
    }


def _changes_nothing(name: str, value: object, vocab_size: int | None) -> bool:
    if value is None or value is False:
        return True
    if "vocab" in name:
        return value == vocab_size
    is_factor = value is not True and not re.search("cap|clip", name)
    return is_factor and value == 1


def _output_embedding(model: Any) -> nn.Linear:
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
    if is_altered(module):
        raise UnsupportedError("the head has hooks or a replaced forward, which the fused head would skip")
