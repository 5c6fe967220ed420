"""Compile each different choice of a matmul's tiles for real models. No GPU is needed."""

import re
import subprocess
import sys
from itertools import product
from tempfile import NamedTemporaryFile

import torch
import triton
from compile_kernels import GPUS, Compiler

from grpokit_generation.kernels import projection
from grpokit_models import Linear, Lora

MLPS = [(1152, 6912), (1536, 8960), (4096, 12288)]
MOST_SPILLED = 128  # bytes a thread


class EachOnce(Compiler):
    seen = set()  # noqa: RUF012

    def compile(self, *args, **kwargs):
        if (key := (self.capability, *kwargs.items())) not in self.seen:
            self.seen.add(key)
            with NamedTemporaryFile() as file:
                file.write(super().compile(*args, **kwargs).asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            spilled = int(re.search(r"STACK:(\d+)", usage)[1])
            assert spilled <= MOST_SPILLED, f"{spilled} bytes of registers spill with {key}"


def linear(outputs, inputs, rank):
    weight, down, up = (torch.empty(shape).bfloat16() for shape in ((outputs, inputs), (rank, inputs), (outputs, rank)))
    return Linear(weight, None, Lora(down, up, 2.0) if rank else None)


if __name__ == "__main__":
    projection._project = EachOnce(projection._project)
    projection.gpu_of = lambda _: GPUS[Compiler.capability]
    Compiler.capability = int(sys.argv[1])
    for (width, inner), rank in product(MLPS, (0, 16, 64)):
        up, down = linear(inner, width, rank), linear(width, inner, rank)
        for rows in (32, 64, 256):
            x = torch.empty(rows, width, dtype=torch.bfloat16)
            projection.project(projection.project_gated(x, up, up, "silu"), [down])
