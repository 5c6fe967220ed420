"""Compile each kernel for the card on the command line, with the arguments that its launcher passes."""

import re
import sys
from types import SimpleNamespace

import torch
from tables import cache_for

import triton_harness
from grpokit_generation import SamplingConfig
from grpokit_generation.attention import AttentionLayer
from grpokit_generation.cache import Cache
from grpokit_generation.kernels import (
    attention,
    drafts,
    gating,
    heads,
    merge,
    projection,
    recurrence,
    residual,
    routers,
    sampling,
    spans,
    steps,
)
from grpokit_generation.kernels.gpu import Gpu
from grpokit_generation.routers import RoutePlaces
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step
from grpokit_models import AttentionWeights, DeltaRule, Gating, Linear, Lora, Norm, ShortConv

CPU = torch.device("cpu")
GPUS = {card: Gpu(sms, 1024 * shared, card >= 80) for card, (sms, shared) in triton_harness.CARDS.items()}


class Compiler(triton_harness.Compiler):
    def compile(self, *args, **kwargs):
        if "PDL" in kwargs:
            kwargs |= {"PDL": self.capability >= 90, "launch_pdl": self.capability >= 90}
        compiled = super().compile(*args, **kwargs)
        print(f"{self.kernel.__name__} sm_{self.capability}: {compiled.metadata.shared} bytes of shared memory")
        if self.kernel.__name__ in ("_attend", "_project") and self.capability >= 80:
            assert "cp.async.cg" in compiled.asm["ptx"], "memory is not read in pipelined 16-byte pieces"
            if self.kernel.__name__ == "_project" and not (kwargs["RANK"] or kwargs["BIASED"]):
                assert not re.search(r"ld\.global\S*\.b16", compiled.asm["ptx"]), "weights are read one by one"
            has_numbers = self.kernel.__name__ == "_attend" or args[-1] is not None  # of pages, or 4-bit scales
            is_untuned = has_numbers and self.capability == 100
            # Small blocks have under 16 bytes a thread.
            if not (kwargs.get("MORE") or kwargs.get("RANK") or is_untuned):
                small = compiled.asm["ptx"].count("cp.async.ca")
                assert small <= kwargs["num_stages"] * has_numbers, "some memory is read in pieces of under 16 bytes"
        return compiled


def step_of(tokens, wide):
    return Step(*torch.zeros(6, tokens, dtype=torch.int64), wide)


def launcher(dtype, kv_heads, dim, tokens, wide):
    table = RowTable(SamplingConfig(max_new_tokens=1), 8, CPU)
    return attention.StepAttention(cache_for(kv_heads, dim, None, dtype, CPU), table, step_of(tokens, wide))


def attend(dtype, query_dtype, heads, kv_heads, dim, softcap, wide, number=0, sinks=None):
    query, key = (torch.zeros(8, 1, count, dim, dtype=query_dtype).transpose(1, 2) for count in (heads, kv_heads))
    launcher(dtype, kv_heads, dim, 8, wide)(
        AttentionLayer(number, 0.1, None, softcap, sinks), query, key, key.to(dtype)
    )


def recur(dtype):
    mixer = DeltaRule(ShortConv(6144, 4), 16, 16, 128, 128)
    cache = Cache(SimpleNamespace(layers=[SimpleNamespace(mixer=mixer)]), dtype, CPU)
    step = recurrence.StepRecurrence(cache, RowTable(SamplingConfig(max_new_tokens=1), 8, CPU), step_of(8, False))
    x = step.convolve(0, torch.zeros(8, 6144, dtype=dtype), torch.zeros(6144, 4, dtype=dtype), None, silu=True)
    step.delta_rule(0, *x.view(8, 3, 16, 128).unbind(1), torch.zeros(8, 16), torch.zeros(8, 16, dtype=dtype))


def sample(dtype, wide, **options):
    table = RowTable(SamplingConfig(max_new_tokens=4, **options), 151936, CPU)
    layout = torch.zeros(3, 8, dtype=torch.int64)
    drafts.draft(table, layout)
    steps.advance(table, steps.locate(table, layout, wide), torch.zeros(8, 151936, dtype=dtype))


def gate(experts, top_k, renormalised, records):
    gating, places = Gating(experts, top_k, renormalised, False, False), torch.arange(8)
    routes = RoutePlaces(torch.zeros(8, 2, top_k, dtype=gating.route_dtype), places, places > 3, places)
    routers.gate(gating, torch.zeros(8, experts, dtype=torch.bfloat16), routes if records else None, 1)


def fused_layer(rows, rank=0, dtype=torch.bfloat16):
    def linear(outputs, inputs, bias=None):
        adapter = Lora(torch.empty(rank, inputs, dtype=dtype), torch.empty(outputs, rank, dtype=dtype), 2.0)
        return Linear(torch.empty(outputs, inputs, dtype=dtype), bias, adapter if rank else None)

    x, vector, rotation = torch.zeros(rows, 256, dtype=dtype), torch.zeros(256, dtype=dtype), torch.zeros(1, rows, 64)
    parts = projection.project(x, [linear(256, 256, vector)] * 3)
    for activation in ("silu", "gelu_pytorch_tanh"):
        projection.project_gated(x, linear(8960, 256), linear(8960, 256), activation)
    heads.rotation(torch.arange(rows), torch.zeros(32), 1, dtype)
    raw = heads.RawHeads(parts, rotation, rotation, vector, vector, 1e-6)
    norm = Norm(vector, 1e-6, 1.0)
    heads.finish_heads(parts, AttentionWeights(*[linear(256, 256)] * 4, norm, norm, 64), rotation, rotation, dtype)
    gating.gate(parts[:, :, None, :256], x[None, :, None], "sigmoid", dtype, norm)
    gating.decay_and_strength(parts[:, :, :32], vector[:16], vector[:16])
    for wide in (False, True):
        launcher(dtype, 4, 64, rows, wide).from_parts(AttentionLayer(0, 0.1, None, None), raw)
    stream = residual.Stream(x)
    stream.read(None, dtype)
    stream.add(parts, norm, vector[:1])
    stream.read(norm, dtype)


KERNELS = {
    attention: ["_attend"],
    drafts: ["_draft"],
    gating: ["_gate", "_decay_and_strength"],
    routers: ["_gate_token"],
    heads: ["_finish_heads", "_tabulate"],
    merge: ["_merge"],
    projection: ["_project"],
    recurrence: ["_convolve", "_delta_rule"],
    residual: ["_add_and_normalise"],
    sampling: ["_find_thresholds", "_weigh_chunks", "_draw"],
    spans: ["_divide"],
    steps: ["_locate", "_append"],
}

if __name__ == "__main__":
    for module, names in KERNELS.items():
        for name in names:
            setattr(module, name, Compiler(getattr(module, name)))
    attention.gpu_of = spans.gpu_of = projection.gpu_of = lambda _: GPUS[Compiler.capability]
    for Compiler.capability in map(int, sys.argv[1:]):
        is_turing = Compiler.capability < 80
        half = torch.float16 if is_turing else torch.bfloat16
        fused_layer(8, dtype=half)
        fused_layer(128, dtype=half)
        fused_layer(128, rank=16, dtype=half)
        fused_layer(640, dtype=torch.float32)
        attend(half, half, 12, 2, 128, None, False)
        attend(half, half, 32, 2, 256, None, True)
        attend(torch.float32, torch.float32, 24, 2, 128, None, True)
        attend(half, torch.float32, 8, 4, 256, 50.0, True)
        attend(torch.float32, torch.float32, 4, 2, 24, None, False)
        attend(half, half, 64, 8, 64, None, False, sinks=torch.zeros(64))
        for number, wide in ((0, False), (2, True)):  # The last layer borrows its keys.
            attend(half, half, 8 if is_turing else 16, 1, 512, None, wide, number)
        if is_turing:  # The most that `fits_without_tensor_cores` lets through.
            attend(half, half, 32, 1, 128, None, True)
            attend(torch.float32, torch.float32, 16, 1, 256, None, True)
            attend(torch.float32, torch.float32, 64, 1, 64, None, True)
        recur(half)
        gate(64, 8, False, records=True)
        gate(512, 10, True, records=True)
        gate(60, 1, True, records=False)
        sample(half, False)
        sample(torch.float32, True, top_k=50, top_p=0.9, min_p=0.1, repetition_penalty=1.1)
