"""Peak memory and time of the decoder's forward and backward pass in each checkpointing mode, full and with LoRA.

Without a GPU it runs a tiny model and reports time alone.
"""

import statistics
import time
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from benchmarks.workloads import build_model
from grpokit_checkpointing import checkpointable_layers, enable_checkpointing, parameters_without_gradient

REPEATS = 2


def modes(layers: int) -> dict[str, dict[str, Any]]:
    return {
        "off": {"layers": 0},
        "non-reentrant": {},
        "reentrant": {"reentrant": True},
        "half of the layers": {"layers": layers // 2},
        "offload": {"offload": True},
    }


def one_pass(decoder: nn.Module, ids: Tensor) -> tuple[float, int, int]:
    """Seconds, then the bytes beyond the weights that are held after the forward pass, and at the peak."""
    decoder.zero_grad()
    if ids.is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    loss = decoder(input_ids=ids, use_cache=False).last_hidden_state.mean()
    held = torch.cuda.memory_allocated()
    loss.backward()
    if ids.is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if missing := parameters_without_gradient(decoder):
        raise RuntimeError(f"No gradient reached {missing}.")
    return seconds, held - before, torch.cuda.max_memory_allocated() - before


def report(training: str, decoder: nn.Module, ids: Tensor) -> None:
    for mode, options in modes(len(checkpointable_layers(decoder))).items():
        enable_checkpointing(decoder, **options)
        one_pass(decoder, ids)
        seconds, held, peak = zip(*(one_pass(decoder, ids) for _ in range(REPEATS)), strict=True)
        memory = f"{max(held) / 2**30:.2f} | {max(peak) / 2**30:.2f}" if ids.is_cuda else "n/a | n/a"
        print(f"| {training} | {mode} | {memory} | {statistics.mean(seconds) * 1e3:.0f} |", flush=True)


def main() -> None:
    if torch.cuda.is_available():
        name, dtype, device, shape = "qwen2.5-1.5b", torch.bfloat16, "cuda", (8, 1024)
    else:
        name, dtype, device, shape = "tiny", torch.float32, "cpu", (2, 128)
    decoder = build_model(name, dtype, device).base_model
    ids = torch.randint(decoder.config.vocab_size, shape, device=device)
    hardware = torch.cuda.get_device_name() if ids.is_cuda else "CPU"
    print(f"{name}, {dtype}, {shape[0]} x {shape[1]} tokens, {hardware}, torch {torch.__version__}.")
    print("Memory is beyond the weights; the peak includes gradients. Adapters have the weights' dtype.\n")
    print("| Training | Mode | After forward, GiB | Peak, GiB | ms |\n| --- | --- | --- | --- | --- |")
    report("full", decoder, ids)
    decoder.zero_grad()
    report("LoRA 16", inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), decoder), ids)


if __name__ == "__main__":
    main()
