"""Compile the towers' RoPE for the card on the command line, with the heads of Qwen's published towers."""

import sys

import torch

from grpokit_models.images import rotation
from triton_harness import Compiler


class Telling(Compiler):
    def compile(self, *args, **kwargs):
        super().compile(*args, **kwargs)
        print(2 * kwargs["HALF"])


if __name__ == "__main__":
    Compiler.capability = int(sys.argv[1])
    rotation._rotate = Telling(rotation._rotate)
    for heads, width in ((12, 64), (16, 72), (16, 80)):
        qkv, table = torch.zeros(4, 3, heads, width, dtype=torch.bfloat16, requires_grad=True), torch.zeros(4, width)
        rotation.rotate(qkv, table, table).sum().backward()
