"""An agent's rollout against its slowest episode run alone, which no scheduler can beat.

The trainer runs the `agent` workload. Afterwards the episodes that look slowest are sampled again, one at a time, on
the same `Sampler` and with the same seeds, results and waits. For that both run at a very high temperature and without
speculation; `benchmarks.steps agent` times the default settings. Without a GPU it runs the tiny model.
"""

import argparse
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import mean

import torch

from benchmarks.floor import Runs, add_card_arguments, against_floor, card_for, device_name, rollout_floor
from benchmarks.jobs import Job
from benchmarks.model_sizes import sizes_of
from benchmarks.rollout_clock import now, runs_of
from benchmarks.step_run import measure
from benchmarks.tool_use import tool_seconds
from benchmarks.workloads import STEPS, ToolUse, add_shape_arguments, positive, reshaped
from grpokit.records import Group
from grpokit_generation import Completion, Sampler

Key = tuple[int, int]

# So hot that a token depends on the sampler's noise alone, and not on how a batch rounds: an episode then has the same
# turns when it runs alone. A pass costs the same at any temperature, but such tokens are too easy to draft.
REPEATABLE = {"temperature": 1e4, "draft_tokens": 0}


@dataclass(frozen=True)
class Episode:
    prompt: tuple[int, ...]
    seed: int
    member: int
    runs: Runs
    results: list[tuple[int, ...]]  # of each call
    waits: list[float]

    @property
    def turns(self) -> Runs:
        return self.runs[::2]


def episodes_of(groups: Sequence[Group], tools: ToolUse) -> list[Episode]:
    episodes = []
    for group in groups:
        for index, member in enumerate(group.members):
            tokens = member.completion.token_ids
            runs = runs_of(tokens, member.mask)
            ends = list(accumulate(runs))
            spans = list(zip(ends[::2], ends[1::2], strict=False))
            results = [tokens[start:end] for start, end in spans]
            waits = [tool_seconds(tools, [*member.prompt_ids, *tokens[:start]]) for start, _ in spans]
            episodes.append(Episode(member.prompt_ids, group.prompt.seed, index, runs, results, waits))
    return episodes


def run_alone(sampler: Sampler, episode: Episode, waiting: bool = True) -> float:
    calls = list(zip(episode.waits, episode.results, strict=True))

    def respond(rows: Mapping[Key, Completion]) -> dict[Key, Sequence[int]]:
        if not calls:
            return {}
        seconds, result = calls.pop(0)
        if waiting:
            time.sleep(seconds)
        return dict.fromkeys(rows, result)

    start = now()
    [[again]] = sampler.sample(
        [episode.prompt], 1, seeds=[episode.seed], first_members=[episode.member], respond=respond
    )
    seconds = now() - start
    if (runs := runs_of(again.token_ids, again.sampled)) != episode.runs:
        print(f"    The comparison is off: an episode had runs of {episode.runs} tokens, but of {runs} alone.")
    return seconds


def slowest(sampler: Sampler, episodes: Sequence[Episode], per_token: float, tries: int) -> tuple[float, Episode]:
    likeliest = sorted(episodes, key=lambda episode: sum(episode.waits) + per_token * sum(episode.turns))[-tries:]
    return max(((run_alone(sampler, episode), episode) for episode in likeliest), key=lambda pair: pair[0])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=3, help="timed, after one for warm-up")
    parser.add_argument("--candidates", type=positive, default=3, help="episodes of each step to run alone")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--settings", type=json.loads, default={}, help="more GRPOConfig fields, as JSON")
    add_shape_arguments(parser)
    add_card_arguments(parser)
    if not torch.cuda.is_available():
        parser.set_defaults(model="tiny")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    workload, card = reshaped(STEPS["agent"], options), card_for(device_name(), options)
    assert workload.tools is not None
    print(f"agent: {workload}, {workload.tools.turns} turns, {device_name()}", flush=True)
    settings = REPEATABLE | options.settings
    job = Job(library="grpokit", workload=workload, steps=options.steps, lora=options.lora, settings=settings)
    run = measure(job)
    timings, source = run.timings, run.trainer.algorithm.sampler
    steps = [episodes_of(rollout.result, workload.tools) for rollout in run.clock.rollouts[job.warm_ups :]]
    sizes = sizes_of(workload.model, workload.layers)

    alone = []
    with source.policy.kernels.active():
        example = steps[0][0]
        per_token = min(run_alone(source.engine, example, waiting=False) for _ in range(2)) / sum(example.turns)
        for episodes, rollout, batch in zip(steps, timings.rollouts, timings.batches, strict=True):
            seconds, episode = slowest(source.engine, episodes, per_token, options.candidates)
            alone.append(seconds)
            waits = [wait for one in episodes for wait in one.waits]
            print(f"rollout {against_floor(rollout, rollout_floor(sizes, batch, card), card)}")
            print(f"    {len(episodes)} episodes made {len(waits)} calls, which slept for {sum(waits):.1f} s in all")
            print(
                f"    {rollout / seconds:.2f}x its slowest episode alone: {seconds:.3f} s, "
                f"with turns of {episode.turns} tokens and {sum(episode.waits):.3f} s of tools",
                flush=True,
            )
    memory = "" if timings.peak_gib is None else f", peak {timings.peak_gib:.1f} GiB"
    print(
        f"mean: rollout {mean(timings.rollouts):.3f} s, {mean(timings.rollouts) / mean(alone):.2f}x the slowest "
        f"episode alone; whole step {mean(timings.steps):.3f} s, warm-up {timings.warm_up:.0f} s{memory}"
    )


if __name__ == "__main__":
    main()
