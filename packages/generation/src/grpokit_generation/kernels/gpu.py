"""What the choice of tiles needs to know of a device."""

from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    sms: int  # streaming multiprocessors
    shared_bytes: int  # that one program may use
    tensor_cores: bool = True  # Whether Triton's matmuls use them, which they do from Ampere on.

    @property
    def roomy(self) -> bool:
        return self.shared_bytes >= 220 * 1024


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(8, 99 * 1024)
    properties = torch.cuda.get_device_properties(device)
    from_ampere_on = torch.cuda.get_device_capability(device) >= (8, 0)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin, from_ampere_on)
