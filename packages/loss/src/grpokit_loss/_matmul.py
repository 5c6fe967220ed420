"""Launch the kernels that take hidden states straight to the log-prob's gradient."""

import math

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from grpokit_loss._matmul_kernels import chosen_kernel, odds_kernel, settle_kernel
from grpokit_loss._softmax import Statistics, Transform

ROWS, COLUMNS, DEPTH = 128, 256, 64


def serves(states: Tensor, weight: Tensor, transform: Transform) -> bool:
    """The tiles fill Hopper's shared memory, its copy engine moves aligned 16 bytes, and odds need bf16's range."""
    if not weight.is_cuda or torch.version.hip or torch.cuda.get_device_capability(weight.device)[0] != 9:
        return False
    aligned = all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in (states, weight))
    sized = len(states) > 0 and len(weight) >= 16 * COLUMNS and len(weight) % 8 == weight.shape[1] % 8 == 0
    return aligned and sized and weight.dtype == torch.bfloat16 and transform.softcap is None


def linearize_matmul(
    states: Tensor, weight: Tensor, out: Tensor, ids: Tensor, transform: Transform
) -> tuple[Statistics, Tensor]:
    """What `linearize_` does to `out = states @ weight.T`, without storing that matmul."""
    count, tiles = len(states), math.ceil(len(weight) / COLUMNS)
    gain = transform.scale / transform.temperature / math.log(2)
    sizes = {"VOCAB": len(weight), "HIDDEN": weight.shape[1]}
    chosen, *results = (states.new_empty(count, dtype=torch.float32) for _ in range(5))
    sums = chosen.new_empty(tiles, 2, count)
    blocks = (states, [ROWS, DEPTH]), (weight, [COLUMNS, DEPTH]), (out, [ROWS, COLUMNS // 2])
    descriptors = [TensorDescriptor.from_tensor(tensor, block) for tensor, block in blocks]
    sms = torch.cuda.get_device_properties(weight.device).multi_processor_count if weight.is_cuda else 2
    with torch.cuda.device_of(weight):
        chosen_kernel[(count,)](states, weight, ids, chosen, gain, **sizes, enable_fp_fusion=True)
        odds_kernel[(min(sms, tiles * math.ceil(count / ROWS)),)](
            *descriptors, ids, chosen, sums, count, gain, **sizes,
            ROWS=ROWS, COLUMNS=COLUMNS, DEPTH=DEPTH, num_warps=8, num_stages=4, enable_fp_fusion=True,
        )  # fmt: skip
        settle_kernel[(count,)](
            out, states, weight, ids, chosen, sums.sum(0), *results, gain, transform.slope,
            **sizes, enable_fp_fusion=True,
        )  # fmt: skip
    return Statistics(*results[:3]), results[3]
