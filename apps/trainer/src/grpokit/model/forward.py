"""Run a model on a micro-batch, and pick out the positions that predict its completion tokens."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from peft import PeftModel
from torch import Tensor

from grpokit.model.padding import Padded
from grpokit.model.places import Model
from grpokit_packing import Pack

Result = TypeVar("Result")


def completion_logits(model: Model, inputs: Pack | Padded) -> Tensor:
    """The model's own logits, [N, V]."""
    arguments, pick = _call_plan(model, inputs)
    return pick(model(**arguments).logits)


def at_head(model: Model, inputs: Pack | Padded, replacement: Callable[[Tensor], Result]) -> Result:
    """Give the hidden states [N, H] to `replacement` where the model would give them to its head.

    It runs inside the model's forward, so it sees whatever the architecture does ahead of the head. The head itself is
    left an empty input, so no logits are made.
    """
    arguments, pick = _call_plan(model, inputs)
    results = []

    def intercept(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        results.append(replacement(pick(args[0])))
        return (args[0].detach()[:, :0],)

    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        model(**arguments)
    if len(results) != 1:
        raise RuntimeError(f"the model called its output embedding {len(results)} times in one forward pass")
    return results[0]


def unwrapped(model: Model) -> Model:
    """The transformers model inside a PEFT model."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _call_plan(model: Model, inputs: Pack | Padded) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
    """The model's arguments, and how to get [N, ...] from the [B, positions, ...] that reaches its head."""
    if isinstance(inputs, Pack):
        return {**inputs.model_inputs(), "logits_to_keep": inputs.predictors}, lambda values: values.squeeze(0)
    arguments: dict[str, Any] = {
        "input_ids": inputs.input_ids,
        "attention_mask": inputs.attention_mask,
        "use_cache": False,
    }
    if "logits_to_keep" in inspect.signature(type(unwrapped(model)).forward).parameters:
        arguments["logits_to_keep"] = inputs.tail
    # The predictors count from the end, so they hold whether or not the front was trimmed.
    return arguments, lambda values: values[inputs.row_index, inputs.predictors]
