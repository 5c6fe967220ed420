"""Sampling alone, in the shape of a serving benchmark: different prompts, one completion each, and no stop token.

The time includes the prefill, and the tokens counted are those written. Without a GPU it runs the tiny model.
"""

import argparse

import torch

from benchmarks.floor import Batch, add_card_arguments, against_floor, card_for, device_name, rollout_floor
from benchmarks.model_sizes import count
from benchmarks.rollout_clock import now
from benchmarks.warm_up import sample_briefly
from benchmarks.workloads import MODELS, build_model, placement, positive, random_prompts
from grpokit_generation import Sampler, SamplingConfig

GIB = 2**30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b" if torch.cuda.is_available() else "tiny")
    parser.add_argument("--layers", type=positive, help="keep only the model's first layers")
    parser.add_argument("--prompts", type=positive, default=396)
    parser.add_argument("--generations", type=positive, default=1)
    parser.add_argument("--prompt-tokens", type=positive, default=128)
    parser.add_argument("--new-tokens", type=positive, default=1024)
    parser.add_argument("--max-cache-gib", type=float, help="the default follows free memory")
    parser.add_argument("--repeats", type=positive, default=1)
    add_card_arguments(parser)
    return parser.parse_args()


def main() -> None:
    options, (dtype, device) = parse_arguments(), placement()
    card = card_for(device_name(), options)
    model = build_model(options.model, dtype, device, options.layers)
    prompts = random_prompts(options.prompts, options.prompt_tokens, model.config.get_text_config().vocab_size)
    cap = None if options.max_cache_gib is None else int(options.max_cache_gib * GIB)
    print(
        f"{options.model}, {dtype}, {device_name()}: {options.prompts} prompts x {options.generations}, "
        f"{options.prompt_tokens} tokens in and {options.new_tokens} out"
    )
    start = now()
    sampler = Sampler(model, SamplingConfig(max_new_tokens=options.new_tokens), max_cache_bytes=cap)
    if sampler.fallback_reason:
        raise SystemExit(f"The engine is not in use: {sampler.fallback_reason}")
    sample_briefly(sampler, prompts, options.generations)
    print(f"warm-up: {now() - start:.1f} s, {sampler.captures} graphs", flush=True)

    for repeat in range(options.repeats):
        seeds = range(repeat * len(prompts), (repeat + 1) * len(prompts))
        captures, start = sampler.captures, now()
        groups = sampler.sample(prompts, options.generations, seeds=seeds)
        seconds = now() - start
        batch = Batch(options.prompt_tokens, [[[len(row.token_ids)] for row in group] for group in groups])
        tokens, floor = sum(map(sum, batch.rows)), rollout_floor(count(model), batch, card)
        print(against_floor(seconds, floor, card))
        print(f"    {tokens / seconds:,.0f} tokens/s, where the floor is {tokens / floor:,.0f}")
        stats = sampler.stats
        print(
            f"    {stats.steps} passes, {stats.preemptions} pre-emptions, {sampler.captures - captures} new graphs, "
            f"peak cache {stats.peak_cache_bytes / GIB:.1f} GiB",
            flush=True,
        )
    if device == "cuda":
        print(f"peak memory: {torch.cuda.max_memory_allocated() / GIB:.1f} GiB")


if __name__ == "__main__":
    main()
