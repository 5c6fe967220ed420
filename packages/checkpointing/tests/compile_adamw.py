"""Compile the AdamW kernel for the card on the command line, with each kind of weight and master."""

import sys

import torch

from grpokit_checkpointing import adamw, adamw_kernel, keep_master_weights
from triton_harness import Compiler


class Telling(Compiler):
    def compile(self, *args, **kwargs):
        super().compile(*args, **kwargs)
        print(args[2].dtype)


if __name__ == "__main__":
    Compiler.capability = int(sys.argv[1])
    adamw_kernel.adamw, adamw._has_triton = Telling(adamw_kernel.adamw), lambda _: True
    for dtype, compact in ((torch.bfloat16, True), (torch.bfloat16, False), (torch.float16, False)):
        weight = torch.zeros(4096, dtype=dtype, requires_grad=True)
        weight.grad = torch.zeros_like(weight)
        keep_master_weights(torch.optim.AdamW([weight], fused=True), compact=compact).step()
