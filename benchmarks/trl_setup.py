"""What TRL needs, beyond its settings, to run hybrids at all on some GPUs and mixtures of experts at its best."""

from contextlib import ExitStack, nullcontext
from importlib.util import find_spec

from transformers import PreTrainedModel

from grpokit_models import DeltaRule, describe, patch


def help_trl(stack: ExitStack, model: PreTrainedModel, grouped_decoding: bool) -> None:
    rules = [layer.mixer for layer in describe(model.config).layers if isinstance(layer.mixer, DeltaRule)]
    if rules and model.device.type == "cuda" and find_spec("fla"):
        from grpokit_models.fla_delta_rule import fixed_settings

        # It gets the kernels that grpokit runs. fla would refuse its backward pass on Hopper with Triton 3.6.
        stack.enter_context(fixed_settings(rules[0].key_dim == rules[0].value_dim == 128).active())
    if grouped_decoding:  # transformers would copy the experts' weights for each token, which suits only a few rows.
        patch(stack, vars(model), "_optimize_model_for_decode", nullcontext)
