"""Time and memory of the head and the loss, forward and backward: `python -m benchmarks.head --output head.json`.

Every contender starts from hidden states and a head weight, and ends with the gradient of both for an on-policy `dapo`
loss. Memory is the peak above those inputs, gradients included.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import LOSSES, LossWorkload
from grpokit_loss import Head, LossBatch, Objective, grpo_loss, row_weights

SWEEP_LENGTHS = (256, 512, 1024, 2048, 4096)
TINY = LossWorkload(sequences=2, length=8, hidden_size=32, vocab_size=500)
# Two right answers differ by a few roundings of the dtype. A wrong weight or shift differs by about 1.
AGREEMENT = {torch.bfloat16: 0.02, torch.float32: 1e-4}


@dataclass(frozen=True)
class Problem:
    hidden: Tensor  # [sequences, length, H]
    weight: Tensor  # [V, H]
    token_ids: Tensor  # [sequences, length]
    advantages: Tensor  # [sequences]


Step = Callable[[], tuple[Tensor, ...]]


def make_problem(shape: LossWorkload, device: str, dtype: torch.dtype) -> Problem:
    torch.manual_seed(0)
    with torch.device(device):
        return Problem(
            torch.randn(shape.sequences, shape.length, shape.hidden_size, dtype=dtype).requires_grad_(),
            torch.randn(shape.vocab_size, shape.hidden_size, dtype=dtype).mul_(0.02).requires_grad_(),
            torch.randint(shape.vocab_size, (shape.sequences, shape.length)),
            torch.randn(shape.sequences),
        )


def with_backward(problem: Problem, loss: Callable[[], Tensor]) -> Step:
    return lambda: torch.autograd.grad(loss(), (problem.hidden, problem.weight))


def clipped_loss(logprobs: Tensor, problem: Problem) -> Tensor:
    ratio = (logprobs - logprobs.detach()).exp().view_as(problem.token_ids)
    advantages = problem.advantages[:, None]
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def grpokit(problem: Problem, chunk_size: int | None = None) -> Step:
    sequences, length = problem.token_ids.shape
    objective, lengths = Objective(), (length,) * sequences
    weights = row_weights(lengths, objective).to(problem.weight.device)
    batch = LossBatch(problem.token_ids.flatten(), lengths, problem.advantages, weights)
    head = Head(problem.weight)
    return with_backward(
        problem, lambda: grpo_loss(problem.hidden.flatten(0, 1), head, batch, objective, chunk_size=chunk_size).loss
    )


def trl(problem: Problem) -> Step:
    """The call that `GRPOTrainer` makes through `add_fused_lm_head`, less its copy of the unpadded hidden states."""
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    def loss() -> Tensor:
        inputs = (problem.hidden.flatten(0, 1), problem.weight, None, problem.token_ids.flatten())
        settings = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy"), None, None)
        with torch.autocast("cuda", torch.bfloat16, enabled=problem.weight.is_cuda):
            logprobs = _ChunkedLogProbFunction.apply(*inputs, *settings)[0]
        return clipped_loss(logprobs, problem)

    return with_backward(problem, loss)


def liger_triton(problem: Problem) -> Step:
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    def loss() -> Tensor:
        # Liger expects the unused logits after the last token too.
        logits = torch.nn.functional.pad(problem.hidden, (0, 0, 0, 1)) @ problem.weight.T
        inputs = (logits, None, None, problem.token_ids, problem.advantages)
        return triton_grpo_loss(*inputs, temperature=1.0, beta=0.0, eps_high=0.2, reduce=True)[0]

    return with_backward(problem, loss)


def liger_fused_linear(problem: Problem) -> Step:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    # Liger would compile only the per-token arithmetic, none of the work over the vocabulary.
    module = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, compiled=False)
    inputs = (problem.hidden, problem.weight, problem.token_ids, torch.ones_like(problem.token_ids), problem.advantages)
    return with_backward(problem, lambda: module(*inputs)[0])


def plain_torch(problem: Problem) -> Step:
    def loss() -> Tensor:
        logprobs = (problem.hidden @ problem.weight.T).float().log_softmax(-1)
        return clipped_loss(logprobs.gather(-1, problem.token_ids[..., None]), problem)

    return with_backward(problem, loss)


def gemms(problem: Problem) -> Step:
    """The floor: the three products at full size, with nothing between them. It has no gradient to compare."""
    hidden, weight = problem.hidden.detach().flatten(0, 1), problem.weight.detach()

    def step() -> tuple[Tensor, ...]:
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    return step


CONTENDERS: dict[str, Callable[[Problem], Step]] = {
    "grpokit": grpokit,
    "trl": trl,
    "liger-triton": liger_triton,
    "gemms": gemms,
    "torch": plain_torch,
    "liger-fused-linear": liger_fused_linear,
}


def timed(step: Step, cuda: bool) -> tuple[float, float | None, tuple[Tensor, ...]]:
    """Milliseconds, extra GiB (on a GPU) and the gradients of one call."""
    if cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated() if cuda else 0, time.perf_counter()
    grads = step()
    if cuda:
        torch.cuda.synchronize()
    elapsed = 1000 * (time.perf_counter() - start)
    return elapsed, (torch.cuda.max_memory_allocated() - before) / 2**30 if cuda else None, grads


def measure(step: Step, cuda: bool, seconds: float) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
    """One call to warm up, then as many as fit in `seconds`."""
    step()
    times: list[float] = []
    while not times or (sum(times) < 1000 * seconds and len(times) < 20):
        elapsed, memory, grads = timed(step, cuda)
        times.append(elapsed)
    return {"ms": statistics.median(times), "extra_gib": memory, "repeats": len(times)}, grads


def distance(grads: tuple[Tensor, ...], baseline: tuple[Tensor, ...]) -> float:
    pairs = zip(grads, baseline, strict=True)
    return torch.stack([(a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32) for a, b in pairs]).max().item()


def compare(
    label: str, problem: Problem, contenders: dict[str, Callable[[Problem], Step]], seconds: float
) -> dict[str, dict[str, Any]]:
    """Measure each contender, and how far its gradients are from the first one's."""
    results, baseline = {}, None
    if problem.weight.is_cuda:  # A cool card clocks higher, which would favour whoever goes first.
        measure(gemms(problem), cuda=True, seconds=2 * seconds)
    for name, build in contenders.items():
        try:
            result, grads = measure(build(problem), problem.weight.is_cuda, seconds)
            if name != "gemms":
                baseline = baseline or grads
                result["gradient_distance"] = distance(grads, baseline)
                result["agrees"] = result["gradient_distance"] < AGREEMENT[problem.weight.dtype]
            del grads
        except torch.OutOfMemoryError:
            result = {"out_of_memory": True}
        torch.cuda.empty_cache()
        results[name] = result
        shown = (
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in result.items()
        )
        print(f"{label:<12}{name:<20}", *shown, flush=True)
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="contenders to run")
    parser.add_argument("--shapes", nargs="*", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--lengths", nargs="*", type=int, help="sequence lengths to sweep on the 1.5b shape")
    parser.add_argument("--chunk-sizes", nargs="+", type=int, default=[], help="also run grpokit with these")
    parser.add_argument("--tiny", action="store_true", help="check the contenders on a CPU, at a tiny size")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("no CUDA GPU was found. Pass --tiny to check the benchmark on a CPU.")
    if arguments.lengths is None:
        arguments.lengths = [4, 8, 16] if arguments.tiny else SWEEP_LENGTHS
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.tiny and os.environ.get("TRITON_INTERPRET") != "1":
        # Triton reads this when it is imported, which transformers has already done.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "TRITON_INTERPRET": "1"})
    device, dtype = ("cpu", torch.float32) if arguments.tiny else ("cuda", torch.bfloat16)
    contenders = {name: build for name, build in CONTENDERS.items() if name in arguments.only}
    contenders |= {f"grpokit-{size}": partial(grpokit, chunk_size=size) for size in arguments.chunk_sizes}
    shapes = {"tiny": TINY} if arguments.tiny else {name: LOSSES[name] for name in arguments.shapes}
    base = TINY if arguments.tiny else LOSSES["1.5b"]
    report: dict[str, Any] = {
        "device": "cpu" if arguments.tiny else torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "trl", "liger-kernel")},
        "shapes": {},
        "sweep": {},
    }
    jobs = [("shapes", name, shape, 0.6) for name, shape in shapes.items()]
    jobs += [("sweep", str(length), replace(base, length=length), 0.2) for length in arguments.lengths]
    measured: dict[LossWorkload, dict[str, dict[str, Any]]] = {}
    for section, name, shape, seconds in jobs:
        if shape not in measured:
            measured[shape] = compare(name, make_problem(shape, device, dtype), contenders, seconds)
        report[section][name] = {**asdict(shape), "results": measured[shape]}
        if arguments.output:
            arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    if wrong := {name for results in measured.values() for name, r in results.items() if r.get("agrees") is False}:
        raise SystemExit(f"These gradients differ from the first contender's: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
