"""Where this package's Triton kernels run."""

import torch

from grpokit_models import reason_against_triton


def kernels_serve(device: torch.device) -> bool:
    return torch.version.hip is None and reason_against_triton(device) is None
