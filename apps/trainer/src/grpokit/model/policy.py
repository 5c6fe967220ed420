"""The model as a policy: log-probs and the loss of a micro-batch, on whichever paths are on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpokit.model.forward import completion_hidden, completion_logits
from grpokit.model.places import Model
from grpokit.model.walking import modules_of
from grpokit.records import MicroBatch
from grpokit_checkpointing import autocast
from grpokit_loss import (
    Head,
    LossOutput,
    Objective,
    TokenLogprobs,
    grpo_loss,
    liger_grpo_loss,
    logprobs_from_logits,
    loss_from_logits,
    token_logprobs,
)
from grpokit_models import Patches, Routers, forced_routes, patch
from grpokit_packing import FusedLayers, GroupedExperts, packed_attention

_CASTS_INPUT = "cast_input_dtype_enabled"  # PEFT's own helper for this switch walks the model twice, by name.


@dataclass(frozen=True, kw_only=True)
class Policy:
    model: Model
    objective: Objective
    temperature: float
    autocast_dtype: torch.dtype | None
    backend: str
    head: Head | None  # None: use the model's own logits
    head_module: Any  # holds the head's weights, which FSDP replaces for each pass
    packed: bool
    kernels: Patches
    fused_layers: FusedLayers | None
    experts: GroupedExperts | None
    routers: Routers | None  # None without experts, or if the routers are not known
    fp32_head: bool
    router_coefficient: float  # of a mixture of experts' load-balancing loss

    @contextmanager
    def active(self) -> Iterator[None]:
        """Hold this around forward and backward both, because checkpointed layers run again in the backward pass."""
        modules = modules_of(self.model)
        if any(module.training for module in modules):
            self.model.eval()  # Dropout would make the scored policy differ from the one that was sampled.
        with ExitStack() as stack:
            stack.enter_context(self.kernels.active())
            if self.packed:
                stack.enter_context(packed_attention(self.model))
            if self.fused_layers:
                stack.enter_context(self.fused_layers.active(accumulate=True))
            if self.experts:
                stack.enter_context(self.experts.active())
            if self.autocast_dtype is not None and hasattr(self.model, "peft_config"):
                # PEFT widens each adapter's input to fp32, only for autocast to narrow it again and save that copy.
                for module in modules:
                    if _CASTS_INPUT in vars(module):
                        patch(stack, vars(module), _CASTS_INPUT, False)
            yield

    def replaying(self, micro: MicroBatch) -> AbstractContextManager[None]:
        """Send tokens to the experts that the sampler chose. Hold this around `loss` and its backward pass."""
        if not (self.routers and micro.routed) or micro.routed.routes is None:
            return nullcontext()
        return forced_routes(self.routers, micro.routed.routes, None if micro.routed.complete else micro.routed.known)

    @torch.no_grad()
    def scores(self, micro: MicroBatch) -> TokenLogprobs:
        with self.replaying(micro):
            return self._scores(micro)

    def zero_loss(self, micro: MicroBatch) -> Tensor:
        """Zero, with a gradient of zero for the same weights as the loss."""
        return self._scores(micro).logprobs.sum() * 0

    def _scores(self, micro: MicroBatch) -> TokenLogprobs:
        token_ids = micro.targets.token_ids
        with autocast(self.model.device, self.autocast_dtype):
            if self.head is None:
                logits = completion_logits(self.model, micro.inputs)
                return logprobs_from_logits(logits, token_ids, temperature=self.temperature)
            with self._at_head(micro) as (hidden, head):
                return token_logprobs(hidden, head, token_ids, temperature=self.temperature, backend=self._backend)

    def loss(self, micro: MicroBatch) -> LossOutput:
        targets, objective, temperature = micro.targets, self.objective, self.temperature
        with autocast(self.model.device, self.autocast_dtype):
            if self.backend == "liger":
                logits = completion_logits(self.model, micro.inputs)
                # Behind a plain head no backward pass reads the logits again, so their gradient may replace them.
                spare = self.head is not None and self.head.softcap is None
                return liger_grpo_loss(logits, targets, objective, temperature=temperature, overwrite_logits=spare)
            if self.head is None:
                logits = completion_logits(self.model, micro.inputs)
                return loss_from_logits(logits, targets, objective, temperature=temperature)
            with self._at_head(micro) as (hidden, head):
                return grpo_loss(hidden, head, targets, objective, temperature=temperature, backend=self._backend)

    @contextmanager
    def _at_head(self, micro: MicroBatch) -> Iterator[tuple[Tensor, Head]]:
        """Run the model up to its head, and give the fused head's inputs, in their precision."""
        assert self.head is not None
        hidden = completion_hidden(self.model, micro.inputs)
        head = replace(self.head, weight=self.head_module.weight, bias=self.head_module.bias)
        if not self.fp32_head:
            yield hidden, head
            return
        with torch.autocast(hidden.device.type, enabled=False):
            yield hidden.float(), replace(head, weight=head.weight.float())

    @property
    def _backend(self) -> Any:
        return "auto" if self.backend == "liger" else self.backend
