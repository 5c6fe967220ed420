"""An fp32 master as its bf16 weight and an int16 remainder: the difference of their bits.

bf16 is the upper half of fp32, so the two hold the whole master. The exception is a tie that rounds towards zero,
whose remainder of 2**15 is one too large: that master moves to the next fp32 value towards its weight.
"""

import torch
from torch import Tensor

MASTER = "master_weight"
REMAINDER = "master_remainder"
_PIECE = 1 << 24  # entries converted at once, to bound the temporary tensors


def remainder_of(master: Tensor) -> Tensor:
    remainder = torch.empty(master.shape, dtype=torch.int16, device=master.device)
    for values, out in zip(_pieces(master), _pieces(remainder), strict=True):
        difference = values.view(torch.int32) - values.bfloat16().float().view(torch.int32)
        out.copy_(difference.clamp_(max=2**15 - 1))
    return remainder


def master_of(weight: Tensor, remainder: Tensor, device: torch.device | str) -> Tensor:
    if weight.shape != remainder.shape:
        raise RuntimeError(
            f"A weight of size {list(weight.shape)} has optimizer state of size {list(remainder.shape)}. "
            "Make a new optimizer after resizing a weight."
        )
    master = torch.empty(weight.shape, dtype=torch.float32, device=device)
    for rounded, rest, out in zip(_pieces(weight), _pieces(remainder), _pieces(master), strict=True):
        values = (rounded.float().view(torch.int32) + rest).view(torch.float32)
        # A weight that someone else wrote may not fit its remainder: a zero and a negative one would make a NaN.
        out.copy_(torch.where(values.to(rounded.dtype) == rounded, values, rounded))
    return master


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().reshape(-1).split(_PIECE)
