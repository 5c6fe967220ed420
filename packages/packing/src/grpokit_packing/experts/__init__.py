"""Run a mixture's experts as grouped matmuls, on the modules' own weights and adapters."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from grpokit_models import StandIn, experts_modules, patch, read_experts
from grpokit_packing.experts.function import grouped_experts
from grpokit_packing.experts.probe import probe_experts


class GroupedExperts:
    """Faster, leaner experts for training, on packs or padded batches. Build it under training's autocast.

    `unsupported_reason` is None, or why `active` leaves the model as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = experts_modules(model)
        self._modules = [module for module in modules if read_experts(module)]
        self.unsupported_reason: str | None = None
        if weights := self._modules and read_experts(self._modules[0]):
            self.unsupported_reason = probe_experts(model, self.active, weights)
        elif modules:
            self.unsupported_reason = (
                "the experts have custom code, quantized weights or an adapter other than one LoRA"
            )
        else:
            self.unsupported_reason = "the model has no experts that transformers' experts interface serves"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Under activation checkpointing, the block must hold the backward pass too."""
        with ExitStack() as stack:
            for module in () if self.unsupported_reason else self._modules:
                own = vars(module).get("forward")
                if own is None:  # Any other has been put there since the probe, or by an enclosing block.
                    patch(stack, vars(module), "forward", StandIn(_forward, module, module.forward))
            yield


def _forward(module: Any, own: Callable[..., Tensor], *args: Tensor, **options: Any) -> Tensor:
    """The weights are read at each call, since FSDP replaces them."""
    usual = len(args) == 3 and not options and args[0].ndim == 2 and len(args[0]) > 0
    if not usual or (weights := read_experts(module)) is None:
        return own(*args, **options)
    x, routes, shares = args
    return grouped_experts(x, routes, shares, weights)
