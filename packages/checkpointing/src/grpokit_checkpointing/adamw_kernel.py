"""One AdamW step of a half-precision weight and its fp32 master, in a single pass over their memory."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _complement_of_power(log_base, exponent):
    """1 - base ** exponent. Near 0 the subtraction would cancel, so a series takes over."""
    x = log_base * exponent
    return tl.where(x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))), 1 - tl.exp(x))


@triton.jit
def adamw(
    weight_ptr, gradient_ptr, master_ptr, mean_ptr, square_ptr, step_ptr, count,
    rate, decay, gain1, gain2, log_beta1, log_beta2, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    """`decay` is the rate times the weight decay, and a gain is 1 - beta."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    weight, master = tl.load(weight_ptr + offsets, inside), tl.load(master_ptr + offsets, inside)
    gradient = tl.load(gradient_ptr + offsets, inside).to(tl.float32)
    mean, square = tl.load(mean_ptr + offsets, inside), tl.load(square_ptr + offsets, inside)
    step = tl.load(step_ptr).to(tl.float32)

    master = tl.where(master.to(weight.dtype) == weight, master, weight.to(tl.float32))  # Someone else's write wins.
    mean += gain1 * (gradient - mean)
    square += gain2 * (gradient * gradient - square)
    spread = tl.sqrt_rn(square / _complement_of_power(log_beta2, step)) + eps
    master -= decay * master + rate / _complement_of_power(log_beta1, step) * mean / spread

    tl.store(mean_ptr + offsets, mean, inside)
    tl.store(square_ptr + offsets, square, inside)
    tl.store(master_ptr + offsets, master, inside)
    tl.store(weight_ptr + offsets, master.to(weight.dtype), inside)
