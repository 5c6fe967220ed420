"""A mixture's experts as decoding runs them: on kernels that read nothing on the host, or on their torch twin."""

from collections.abc import Hashable
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch import Tensor

from grpokit_generation.weights import lasting_copy
from grpokit_models import ExpertWeights, StandIn, experts_modules, map_tensors, mix_experts, patch, read_experts


class DecodeExperts:
    """Stands in for every experts module that can be read. The others run as themselves."""

    def __init__(self, model: Any, dtype: torch.dtype, *, with_kernels: bool, enabled: bool) -> None:
        self._model = model
        self._dtype = dtype
        self._copies: list[Tensor] = []  # They keep their addresses, as graphs need.
        self._with_kernels = with_kernels
        self.enabled = enabled
        self.served = False  # Whether the last installation stood in for any module.
        self.widths: Tensor | None = None  # Of the running step. A token with 0 is padding, and gets no expert.

    def install(self, stack: ExitStack) -> Hashable:
        """With the present weights, until the stack closes. Returns what a graph bakes in beside their addresses."""
        modules = experts_modules(self._model) if self.enabled else []
        copies: list[Tensor] = []
        marks = []
        for module in modules:
            weights = read_experts(module)
            marks.append(weights and (weights.gate, weights.gate_up.lora is None, weights.down.lora is None))
            if weights:
                patch(stack, vars(module), "forward", StandIn(self._forward, self._prepared(module, weights, copies)))
        self._copies = copies
        self.served = any(marks)
        stack.callback(setattr, self, "widths", None)
        return tuple(marks), tuple(copy.data_ptr() for copy in copies)

    def _prepared(self, module: Any, weights: ExpertWeights, copies: list[Tensor]) -> ExpertWeights:
        """All in one type, and dense. Weights of 16 bits stay as they are, since a copy would double the model."""
        own = weights.gate_up.weight.dtype
        dtype = own if own.itemsize == 2 else self._dtype
        numbers = count()

        def prepare(source: Tensor) -> Tensor:
            owner = module, next(numbers)
            dense = source.is_contiguous() or source.mT.is_contiguous()
            if dense and source.dtype == dtype:
                return source
            copy = lasting_copy(owner, source, dtype, torch.preserve_format if dense else torch.contiguous_format)
            copies.append(copy.copy_(source))
            return copy

        return map_tensors(weights, prepare)

    def _forward(
        self, weights: ExpertWeights, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if not self._with_kernels:
            with torch.autocast(hidden_states.device.type, enabled=False):
                return mix_experts(hidden_states, top_k_index, top_k_weights, weights)
        from grpokit_generation.kernels import experts

        return experts.mix_experts(hidden_states, top_k_index, top_k_weights, weights, self.widths)
