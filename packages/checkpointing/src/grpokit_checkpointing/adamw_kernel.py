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
def _upper_half(master):
    """The bits of an fp32 value once it is rounded to bf16: to the nearest, and to even on a tie."""
    bits = master.to(tl.int32, bitcast=True)
    return tl.where(master == master, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF) << 16


@triton.jit
def _load_master(weight_ptrs, master_ptrs, inside):
    """Where the weight is not its master rounded, someone else wrote it, and their value wins."""
    weight, master = tl.load(weight_ptrs, inside), tl.load(master_ptrs, inside)
    if master.dtype == tl.int16:
        upper = weight.to(tl.int16, bitcast=True).to(tl.int32) << 16
        whole = (upper + master).to(tl.float32, bitcast=True)
        whole = tl.where(_upper_half(whole) == upper, whole, upper.to(tl.float32, bitcast=True))
    else:
        whole = tl.where(master.to(weight.dtype) == weight, master, weight.to(tl.float32))
    return whole


@triton.jit
def _store_master(weight_ptrs, master_ptrs, master, inside):
    if master_ptrs.dtype.element_ty == tl.int16:
        upper = _upper_half(master)
        tl.store(master_ptrs, tl.minimum(master.to(tl.int32, bitcast=True) - upper, 0x7FFF).to(tl.int16), inside)
        tl.store(weight_ptrs, (upper >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
    else:
        tl.store(master_ptrs, master, inside)
        tl.store(weight_ptrs, master.to(weight_ptrs.dtype.element_ty), inside)


@triton.jit
def adamw(
    weight_ptr, gradient_ptr, master_ptr, mean_ptr, square_ptr, step_ptr, count,
    rate, decay, gain1, gain2, log_beta1, log_beta2, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    """`decay` is the rate times the weight decay, and a gain is 1 - beta. A master in int16 is a remainder."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    master = _load_master(weight_ptr + offsets, master_ptr + offsets, inside)
    gradient = tl.load(gradient_ptr + offsets, inside).to(tl.float32)
    mean, square = tl.load(mean_ptr + offsets, inside), tl.load(square_ptr + offsets, inside)
    step = tl.load(step_ptr).to(tl.float32)

    mean += gain1 * (gradient - mean)
    square += gain2 * (gradient * gradient - square)
    spread = tl.sqrt_rn(square / _complement_of_power(log_beta2, step)) + eps
    master -= decay * master + rate / _complement_of_power(log_beta1, step) * mean / spread

    tl.store(mean_ptr + offsets, mean, inside)
    tl.store(square_ptr + offsets, square, inside)
    _store_master(weight_ptr + offsets, master_ptr + offsets, master, inside)
