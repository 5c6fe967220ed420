"""How much memory a run uses, in GiB."""

import sys
from collections.abc import Iterable

import psutil
import torch

GIB = 2**30


def memory_in_use(device: torch.device) -> dict[str, float]:
    """The allocator's counters live on the host, so reading them waits for nothing."""
    used = {"memory/process": psutil.Process().memory_info().rss}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        used["memory/process_peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if device.type == "cuda":
        counters = torch.cuda.memory_stats(device)
        used["memory/gpu_allocated"] = counters["allocated_bytes.all.current"]
        used["memory/gpu_reserved"] = counters["reserved_bytes.all.current"]
        used["memory/gpu_peak"] = counters["allocated_bytes.all.peak"]
    return {name: size / GIB for name, size in used.items()}


def memory_held(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    weights = list(model.parameters())
    states = (value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values())
    return {"weights": _gib(weights), "gradients": _gib(one.grad for one in weights), "optimizer": _gib(states)}


def _gib(values: Iterable[object]) -> float:
    """Of a sharded tensor, only this rank's shard counts."""
    tensors = (getattr(value, "_local_tensor", value) for value in values if isinstance(value, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) / GIB
