"""Milliseconds per decoded position at a context of about 300 tokens.

Two rollouts without stop tokens differ only in their length, so the difference of their times is decoding alone, with
the host's share included. Without a GPU it runs the tiny model.
"""

import argparse
import time
from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.workloads import MODELS, build_model, positive, random_prompts
from grpokit_generation import Sampler, SamplingConfig

PROMPT_TOKENS = 228
SHORT, LONG = 8, 136
GROUP = 8


def rollout_seconds(sampler: Sampler, prompts: list[list[int]]) -> float:
    """`sample` returns tokens on the host, so the device has finished by then."""
    start = time.perf_counter()
    sampler.sample(prompts, GROUP, seeds=range(len(prompts)))
    if sampler.fallback_reason:
        raise SystemExit(f"The engine is not in use: {sampler.fallback_reason}")
    return time.perf_counter() - start


def kernel_totals(sampler: Sampler, prompts: list[list[int]]) -> tuple[Counter[str], Counter[str]]:
    """Microseconds and launches of each CUDA kernel in one rollout."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        rollout_seconds(sampler, prompts)
    micros: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    # The raw events: building the profiler's own table for so many kernels takes longer than the benchmark.
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA:
            micros[event.name()] += event.duration_ns() / 1000
            launches[event.name()] += 1
    return micros, launches


def print_profile(short: Sampler, long: Sampler, prompts: list[list[int]]) -> None:
    (base_micros, base_launches), (micros, launches) = kernel_totals(short, prompts), kernel_totals(long, prompts)
    micros, launches, positions = micros - base_micros, launches - base_launches, LONG - SHORT
    print(f"  per position: {micros.total() / positions:.0f} us in {launches.total() / positions:.0f} kernels")
    for name, total in micros.most_common(16):
        print(f"  {total / positions:8.1f} us {launches[name] / positions:6.1f} x  {name[:110]}")


def parse_arguments() -> argparse.Namespace:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen2.5-1.5b" if on_gpu else "tiny")
    parser.add_argument("--layers", type=positive, help="keep only the model's first layers")
    parser.add_argument("--rows", type=int, nargs="+", default=[128, 16], help=f"multiples of {GROUP}")
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--fp32-weights", action="store_true", help="keep float32 weights, under bf16 autocast")
    parser.add_argument("--profile", action="store_true", help="print the top CUDA kernels per position")
    args = parser.parse_args()
    if any(rows < GROUP or rows % GROUP for rows in args.rows):
        parser.error(f"--rows takes positive multiples of {GROUP}")
    if args.profile and not on_gpu:
        parser.error("--profile needs a GPU")
    return args


def main() -> None:
    args, on_gpu = parse_arguments(), torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu and not args.fp32_weights else torch.float32
    model = build_model(args.model, dtype, "cuda" if on_gpu else "cpu", args.layers)
    prompts = random_prompts(max(args.rows) // GROUP, args.prompt_tokens, model.config.get_text_config().vocab_size)
    print(f"{args.model}, {dtype}, {torch.cuda.get_device_name() if on_gpu else 'CPU'}")

    def warmed_up(max_new_tokens: int) -> Sampler:
        config = SamplingConfig(max_new_tokens=max_new_tokens, top_p=args.top_p)
        sampler = Sampler(model, config, autocast_dtype=torch.bfloat16 if on_gpu else None)
        rollout_seconds(sampler, prompts)
        return sampler

    start = time.perf_counter()
    short = warmed_up(SHORT)
    print(f"warm-up: {time.perf_counter() - start:.1f} s, {short.captures} graphs")
    long = warmed_up(LONG)
    for rows in args.rows:
        batch = prompts[: rows // GROUP]
        few, many = (min(rollout_seconds(sampler, batch) for _ in range(3)) for sampler in (short, long))
        per_position = (many - few) / (LONG - SHORT)
        print(
            f"{rows} rows, context {args.prompt_tokens + (SHORT + LONG) // 2}: {1000 * per_position:.2f} ms a position,"
            f" {1000 * (few - (SHORT - 1) * per_position):.0f} ms for set-up and prefill"
        )
        if args.profile:
            print_profile(short, long, batch)


if __name__ == "__main__":
    main()
