"""The reference policy of the KL penalty."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_CHECKED = 65536  # entries of each weight


class Reference:
    """The trainable weights as they were at the start, swapped into the model for the reference pass.

    Frozen weights are not copied, so under LoRA this costs only the adapter, whatever its initial values. The pass
    runs the same layers on the same batch as the policy's, so the KL starts at zero.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._weights = [parameter.detach().clone() for parameter in self._parameters]
        # Integer sums are the same on every device. A fresh LoRA's random half has no effect, and may differ by run.
        self.checksum = sum(
            int(parameter.detach().flatten()[:_CHECKED].contiguous().view(torch.uint8).sum())
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and "lora_A" not in name and "lora_embedding_B" not in name
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        current = [parameter.data for parameter in self._parameters]
        try:
            for parameter, weight in zip(self._parameters, self._weights, strict=True):
                parameter.data = weight
            yield
        finally:
            for parameter, weight in zip(self._parameters, current, strict=True):
                parameter.data = weight
