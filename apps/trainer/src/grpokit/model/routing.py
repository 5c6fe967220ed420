"""The load-balancing loss of a mixture of experts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from grpokit.config import GRPOConfig, settings
from grpokit.model.places import Model
from grpokit_models import Patches

logger = logging.getLogger("grpokit")


def router_coefficient(model: Model, args: GRPOConfig) -> float:
    """The weight of that loss, or 0 if there is none."""
    config, asked = model.config.get_text_config(), args.router_aux_loss_coef
    if not hasattr(config, "output_router_logits"):
        if asked:
            raise ValueError(f"router_aux_loss_coef={asked} needs routers, and {config.model_type} has none. Unset it.")
        return 0.0
    return (getattr(config, "router_aux_loss_coef", None) if asked is None else asked) or 0.0


def without_router_logits(model: Model) -> Patches:
    """A config may ask for them in every pass. The trainer reads the routers itself, or asks where it needs them."""
    config = model.config.get_text_config()
    asks = getattr(config, "output_router_logits", False)
    return Patches(((vars(config), "output_router_logits", False),) if asks else ())


def prepare_for_own_loss(args: GRPOConfig) -> None:
    """For a model whose routers are not known, and which therefore computes that loss itself."""
    if settings.mapping(args.activation_checkpointing_kwargs).get("use_reentrant"):
        raise ValueError(
            "Reentrant checkpointing would drop the gradient of the routers' load-balancing loss. "
            "Set use_reentrant to False, or router_aux_loss_coef=0."
        )
    logger.warning(
        "Packing is off: this model computes its routers' load-balancing loss on batches of "
        "per_device_train_batch_size padded rows. router_aux_loss_coef=0 drops that loss, and is faster."
    )


@contextmanager
def balancing_losses(model: Model) -> Iterator[list[Tensor]]:
    """Collect the loss of each forward pass in the block."""
    losses: list[Tensor] = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "output_router_logits": True}

    def keep(_: Any, __: Any, output: Any) -> None:
        if not isinstance(loss := getattr(output, "aux_loss", None), Tensor):
            raise ValueError("This model returns no load-balancing loss. Set router_aux_loss_coef=0.")
        losses.append(loss)

    with model.register_forward_pre_hook(ask, with_kwargs=True), model.register_forward_hook(keep):
        yield losses
