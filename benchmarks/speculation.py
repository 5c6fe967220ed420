"""Rollouts with and without speculation: of a trained model on real questions, or of a workload's random weights.

Every setting samples the same prompts with the same seeds, in turn. In bf16 their tokens part at near ties, so the
tokens and the longest row of each are printed too: the times compare only as far as those agree.
"""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.floor import device_name
from benchmarks.rollout_clock import now
from benchmarks.workloads import MODELS, STEPS, build_model, placement, positive, random_prompts
from grpokit.model.origin import Origin
from grpokit_generation import Sampler, SamplingConfig
from grpokit_models import MULTI_TOKEN_PREFIX, MultiTokenHead

Prompts = list[list[int]]


@dataclass(frozen=True)
class Task:
    model: PreTrainedModel
    prompts: Prompts  # for the warm-up and all rollouts
    stop_token_ids: list[int]
    head: MultiTokenHead | None


@dataclass(frozen=True)
class Outcome:
    seconds: float
    tokens: float
    longest: float
    passes: float
    tokens_per_pass: float


def trained_task(name: str, data: Path, count: int) -> Task:
    rows = [json.loads(line) for line in data.read_text().splitlines() if line.strip()][:count]
    if len(rows) < count or not all("question" in row for row in rows):
        raise SystemExit(f"--data {data} must hold {count} rows with a 'question', for the warm-up and each rollout.")
    dtype, device = placement()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    declared = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None}
    tensors = Origin(name, {}).tensors_under(MULTI_TOKEN_PREFIX)
    return Task(model.to(device), prompts, sorted(stops), MultiTokenHead(model.config, tensors) if tensors else None)


def random_task(options: argparse.Namespace, count: int) -> Task:
    workload = STEPS[options.workload]
    workload = replace(workload, model=options.architecture or workload.model)
    prompts = random_prompts(count, workload.prompt_tokens, workload.vocab_size)
    model = build_model(workload.model, *placement())
    return Task(model, prompts, list(workload.stop_token_ids), random_head(model) if options.random_head else None)


def random_head(model: PreTrainedModel) -> MultiTokenHead:
    """Its layer is the model's last. Its drafts hold more often at a higher temperature, where noise decides."""
    body = model.get_decoder()
    width = body.config.hidden_size
    tensors = {f"layers.0.{name}": tensor for name, tensor in body.layers[-1].state_dict().items()}
    tensors |= {
        f"{name}.weight": torch.zeros(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    tensors["fc.weight"] = torch.randn(width, 2 * width) / width**0.5
    return MultiTokenHead(model.config, {MULTI_TOKEN_PREFIX + name: tensor for name, tensor in tensors.items()})


def roll_out(sampler: Sampler, prompts: Prompts, generations: int, first_seed: int) -> Outcome:
    start = now()
    groups = sampler.sample(prompts, generations, seeds=range(first_seed, first_seed + len(prompts)))
    seconds = now() - start
    if sampler.fallback_reason:
        raise SystemExit(f"The engine is not in use: {sampler.fallback_reason}")
    lengths = [len(completion.token_ids) for group in groups for completion in group]
    return Outcome(seconds, sum(lengths), max(lengths), sampler.stats.steps, sampler.stats.tokens_per_pass)


def average(outcomes: list[Outcome]) -> Outcome:
    return Outcome(**{name: mean(getattr(one, name) for one in outcomes) for name in vars(outcomes[0])})


def show(label: str, outcomes: dict[str, Outcome]) -> None:
    for setting, one in outcomes.items():
        print(
            f"| {label} | {setting} | {one.seconds:.3f} | {outcomes['off'].seconds / one.seconds:.3f}x | "
            f"{one.tokens_per_pass:.2f} | {one.passes:.0f} | {one.tokens:.0f} | {one.longest:.0f} |",
            flush=True,
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a trained chat model: a folder, or a name on the Hub")
    plain = [name for name, workload in STEPS.items() if not (workload.tools or workload.image_pixels)]
    source.add_argument("--workload", choices=plain, help="its model, with random weights")
    parser.add_argument("--architecture", choices=MODELS, help="in place of the workload's model")
    parser.add_argument("--random-head", action="store_true", help="give it a multi-token head, to time its passes")
    parser.add_argument("--data", type=Path, help="a JSONL file with a `question` column, such as GSM8K")
    parser.add_argument("--prompts", type=positive, help="the default is 16, or the workload's")
    parser.add_argument("--generations", type=positive, help="the default is 8, or the workload's")
    parser.add_argument("--max-completion", type=positive, help="the default is 512, or the workload's")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--rollouts", type=positive, default=4, help="timed, after one for warm-up")
    parser.add_argument("--fixed", type=positive, nargs="+", default=[], help="also draft always this many tokens")
    options = parser.parse_args()
    if bool(options.model) != bool(options.data):
        parser.error("--model and --data go together.")
    if options.data and not options.data.is_file():
        parser.error(f"--data {options.data} is not a file.")
    shape = STEPS[options.workload or "reasoning"]
    for name in ("prompts", "generations", "max_completion"):
        setattr(options, name, getattr(options, name) or getattr(shape, name))
    return options


def main() -> None:
    options = parse_arguments()
    size, count = options.prompts, options.prompts * (options.rollouts + 1)
    task = trained_task(options.model, options.data, count) if options.model else random_task(options, count)
    config = SamplingConfig(
        max_new_tokens=options.max_completion, temperature=options.temperature, stop_token_ids=task.stop_token_ids
    )
    drafts = {"off": 0, "default": None} | {str(tokens): tokens for tokens in options.fixed}
    samplers = {
        setting: Sampler(task.model, config, draft_tokens=tokens, multi_token_head=None if tokens == 0 else task.head)
        for setting, tokens in drafts.items()
    }
    for sampler in samplers.values():
        roll_out(sampler, task.prompts[:size], options.generations, first_seed=0)

    print(f"{options.model or options.workload}, {size} prompts x {options.generations}, {device_name()}")
    print("| Rollout | Drafts | Seconds | Speed-up | Tokens a pass | Passes | Tokens | Longest row |")
    print("| --- " * 8 + "|")
    rollouts = []
    for first in range(size, count, size):
        prompts = task.prompts[first : first + size]
        rollouts.append({name: roll_out(one, prompts, options.generations, first) for name, one in samplers.items()})
        show(str(first // size), rollouts[-1])
    show("mean", {setting: average([outcomes[setting] for outcomes in rollouts]) for setting in samplers})


if __name__ == "__main__":
    main()
