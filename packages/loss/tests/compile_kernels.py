"""Compile every kernel for the GPU architectures on the command line. Needs no GPU, and no TRITON_INTERPRET."""

import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from grpokit_loss import _matmul, _softmax_triton
from grpokit_loss._kernels import gradient_kernel, rescale_kernel, sweep_kernel
from grpokit_loss._softmax import Transform
from grpokit_loss._softmax_triton import BLOCK, WARPS
from triton_harness import Compiler


def build(kernel, architecture, dtype, **constants):
    types = {"logits": f"*{dtype}", "out": f"*{dtype}", "ids": "*i64"}
    types |= dict.fromkeys(["stride", "out_stride", "count"], "i32") | dict.fromkeys(
        ["gain", "squash", "slope"], "fp32"
    )
    constants["BLOCK"] = BLOCK
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = (
        ["logits", "out", "values", "stride", "out_stride", "count"] if constants.get("VOCAB", 0) % 16 == 0 else []
    )
    attributes = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(kernel.arg_names) if name in aligned}
    source = ASTSource(kernel, signature, constants, attributes)
    options = {"num_warps": WARPS, "enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    assert not aligned or "ld.global.v4.b32" in compiled.asm["ptx"], f"{kernel} lost its 16-byte loads"
    return compiled


def build_matmul():
    for name in ("chosen_kernel", "odds_kernel", "settle_kernel"):
        setattr(_matmul, name, Compiler(getattr(_matmul, name)))
    states, weight, out = (torch.empty(size, dtype=torch.bfloat16) for size in [(2, 1536), (4104, 1536), (2, 4104)])
    _matmul.linearize_matmul(states, weight, out, torch.zeros(2, dtype=torch.long), Transform(1.0, 1.0, None))
    _softmax_triton.weigh_kernel = Compiler(_softmax_triton.weigh_kernel)
    _softmax_triton.weigh(weight, torch.empty(len(weight), 1))


if __name__ == "__main__":
    variants = [("bf16", 151936, False, True), ("bf16", 50257, True, True), ("fp16", 67, False, False)]
    for architecture, (dtype, vocab, capped, extra) in product(map(int, sys.argv[1:]), variants):
        build(sweep_kernel, architecture, dtype, VOCAB=vocab, CAPPED=capped, WRITE=extra)
        build(gradient_kernel, architecture, dtype, VOCAB=vocab, CAPPED=capped, ENTROPY=extra)
        build(rescale_kernel, architecture, dtype)
        print(f"sm_{architecture} {dtype}")
    if "90" in sys.argv:
        build_matmul()
