"""Run a model on a micro-batch, and pick out the positions that predict its completion tokens."""

import inspect
from typing import Any

from torch import Tensor, nn

from grpokit.model.places import Model
from grpokit.records import Padded
from grpokit_models import stock_inputs, unwrap
from grpokit_packing import Pack


def completion_logits(model: Model, inputs: Pack | Padded) -> Tensor:
    """The model's own logits, [N, V]."""
    return _predictors(_run(model, inputs).logits, inputs)


def completion_hidden(model: Model, inputs: Pack | Padded) -> Tensor:
    """The hidden states [N, H] that the model would give to its head.

    They are taken inside its forward, after whatever the architecture does ahead of the head. The head itself is left
    an empty input, so no logits are made.
    """
    taken: list[Tensor] = []

    def take(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        taken.append(_predictors(args[0], inputs))
        return (args[0].detach()[:, :0],)

    with model.get_output_embeddings().register_forward_pre_hook(take):
        _run(model, inputs)
    if len(taken) != 1:
        raise RuntimeError(f"the model called its output embedding {len(taken)} times in one forward pass")
    return taken[0]


def _run(model: Model, inputs: Pack | Padded) -> Any:
    if isinstance(inputs, Pack):
        return model(**inputs.model_inputs(), logits_to_keep=inputs.predictors)
    options: dict[str, Any] = {"attention_mask": inputs.attention_mask, "use_cache": False}
    if "logits_to_keep" in inspect.signature(type(unwrap(model)).forward).parameters:
        options["logits_to_keep"] = inputs.tail
    with stock_inputs(unwrap(model), inputs.input_ids, [inputs.images] * len(inputs.input_ids)) as tensors:
        return model(**tensors, **options)


def _predictors(values: Tensor, inputs: Pack | Padded) -> Tensor:
    """[N, ...] from the [B, positions, ...] that reaches the head."""
    if isinstance(inputs, Pack):
        return values.squeeze(0)
    return values[inputs.row_index, inputs.predictors]  # They count from the end, whether or not the front was cut.
