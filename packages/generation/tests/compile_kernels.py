"""Compile each kernel for sm_80 and sm_90 with the arguments that its launcher passes. No GPU is needed."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from grpokit_generation import SamplingConfig
from grpokit_generation.attention import Layer
from grpokit_generation.cache import Cache, CacheShape
from grpokit_generation.kernels import attention, elementwise, projection, sampling
from grpokit_generation.rows import RowTable

CPU = torch.device("cpu")
SMALLEST_SHARED_MEMORY = 99 * 1024  # sm_86 and sm_89


class Compiler:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **kwargs):
        for capability in (80, 90):
            if "CHAINED" in kwargs:
                kwargs |= {"CHAINED": capability >= 90, "launch_pdl": capability >= 90}
            target = GPUTarget("cuda", capability, 32)
            backend = make_backend(target)
            bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
            options, signature, constants, attributes = self.kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
            source = ASTSource(self.kernel, signature, constants, attributes)
            compiled = triton.compile(source, target=target, options=options.__dict__)
            print(f"{self.kernel.__name__} sm_{capability}: {compiled.metadata.shared} bytes of shared memory")
            assert compiled.metadata.shared <= SMALLEST_SHARED_MEMORY
            if self.kernel.__name__ in ("_attend", "_project"):
                assert "cp.async.cg" in compiled.asm["ptx"], "memory is not read in pipelined 16-byte pieces"
                assert "cp.async.ca" not in compiled.asm["ptx"], "some memory is read in pieces of under 16 bytes"


def attend(dtype, query_dtype, heads, kv_heads, dim, softcap, splits):
    rows = RowTable(SamplingConfig(max_new_tokens=1), 8, CPU).select(torch.arange(8))
    query, key = (torch.zeros(8, 1, count, dim, dtype=query_dtype).transpose(1, 2) for count in (heads, kv_heads))
    launcher = attention.DecodeAttention(Cache(CacheShape(1, kv_heads, dim), dtype, CPU), rows, splits)
    launcher(Layer(0, 0.1, None, softcap), query, key, key.to(dtype))


def sample(dtype, **options):
    table = RowTable(SamplingConfig(max_new_tokens=4, **options), 151936, CPU)
    sampling.advance(table, torch.arange(8), torch.zeros(8, 151936, dtype=dtype))


def fused_layer(rows, dtype=torch.bfloat16):
    x, vector = torch.zeros(rows, 256, dtype=dtype), torch.zeros(256, dtype=dtype)
    weight, rotation = torch.zeros(256, 256, dtype=dtype), torch.zeros(rows, 64)
    parts = projection.project(x, [weight] * 3)
    projection.project_gated(x, weight, weight)
    elementwise.finish_heads(parts, (rotation, rotation), [vector] * 3, [vector] * 2, 1e-6, 4, dtype)
    elementwise.add_and_normalise(x.float(), projection.project(x, [weight]), vector, 1e-6, dtype)


if __name__ == "__main__":
    for name in ("_attend", "_merge"):
        setattr(attention, name, Compiler(getattr(attention, name)))
    for name in ("_find_thresholds", "_weigh_chunks", "_draw_and_append"):
        setattr(sampling, name, Compiler(getattr(sampling, name)))
    projection._project = Compiler(projection._project)
    for name in ("_add_and_normalise", "_finish_heads"):
        setattr(elementwise, name, Compiler(getattr(elementwise, name)))
    fused_layer(8)
    fused_layer(128)
    attend(torch.bfloat16, torch.bfloat16, 12, 2, 128, None, 1)
    attend(torch.bfloat16, torch.float32, 8, 4, 256, 50.0, 4)
    attend(torch.float32, torch.float32, 4, 2, 24, None, 4)
    sample(torch.bfloat16)
    sample(torch.float32, top_k=50, top_p=0.9, min_p=0.1, repetition_penalty=1.1)
