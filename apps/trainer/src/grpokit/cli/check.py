"""`grpokit check`: sample one small batch, and say what a run would see, cost and lack."""

import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from statistics import fmean, pstdev

from grpokit.checkpoint.weights import load_weights
from grpokit.cli.flags import read_flags
from grpokit.cli.output import starting_point, with_output_dir
from grpokit.cli.printing import devices, say
from grpokit.cli.processes import ran_in_processes
from grpokit.cli.rehearsal import ENOUGH_SIGNAL, Rehearsal, expected_seconds, rehearse, with_signal
from grpokit.cli.setup import UNRECORDED, make_config, task_and_trainer
from grpokit.config import GRPOConfig
from grpokit.data.prompts import PromptReader
from grpokit.data.schedule import Schedule
from grpokit.errors import as_usage_errors
from grpokit.escaping import shortened
from grpokit.records import Member, ScoredGroup
from grpokit.reporting.console import one_line
from grpokit.reporting.turns import turns

CANNOT_LEARN = 1
_PROMPT_CHARACTERS = 2000
_LITTLE_SIGNAL = 0.25
_MUCH_TRUNCATED = 0.5


def check(argv: Sequence[str]) -> int:
    with as_usage_errors():
        job, values = read_flags(argv, "check")
    if ran_in_processes(job, values, ["check", *argv]):
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        with as_usage_errors():
            args = make_config(job, with_output_dir(values))
            checkpoint = starting_point(args)
            vars(args).update(UNRECORDED, output_dir=scratch)
            task, trainer = task_and_trainer(job, args)
            run = trainer.prepare_run(checkpoint)
            if checkpoint:
                with trainer.algorithm.updater.weights.gathered(write_back=True):
                    load_weights(trainer.model, checkpoint)
        say(f"Checking {checkpoint or job.model_name_or_path} on {task}, on {devices(args)}.")
        with trainer.closing_environments():
            found = rehearse(trainer, run)
    names = trainer.algorithm.scorer.names
    members = [member for scored in found.groups for member in scored.group.kept]
    faults = list(_faults(found, args))
    sections = {
        "The first prompt, as the model reads it": _prompt(members[0], run.data.reader),
        "One whole episode": _episode(members),
        "The best and the worst completion of a group": _completions(found.groups),
        "Lengths in tokens": _lengths(found.groups, args),
        "Rewards": _rewards(found.groups, names),
        "Fast paths": _fast_paths(trainer.fast_paths),
        "Memory and time": [f"Memory plan: {found.memory_plan}.", *_time(found, run.data.schedule, args)],
        "Worth a look": _doubts(found.groups, names, args),
    }
    for title, lines in sections.items():
        body = "".join(f"\n  {line}" for line in lines)
        if body:
            say(f"\n{title}{body}")
    if faults:
        say(f"\nThis run could not learn. {' '.join(faults)}")
        return CANNOT_LEARN
    say("\nThis run can learn.")
    return 0


def _episode(members: Sequence[Member]) -> list[str]:
    """The one with the most turns, if any has tools."""
    longest = max((member.messages or [] for member in members), key=len)
    return [f"| {line}" for turn in turns(longest) for line in shortened(turn, _PROMPT_CHARACTERS).split("\n")]


def _prompt(member: Member, reader: PromptReader) -> list[str]:
    text = str(reader.tokenizer.decode(list(member.prompt_ids)))
    for marker in reader.images.markers if member.images else ():
        text = re.sub(f"({re.escape(marker)}){{2,}}", lambda run: f"{run[1]} x {run[0].count(run[1])} ", text)
    return [f"| {line}" for line in shortened(text, _PROMPT_CHARACTERS).split("\n")]


def _completions(groups: Sequence[ScoredGroup]) -> list[str]:
    scored = max((one for one in groups if one.group.kept), key=lambda one: one.has_signal)
    kept = [i for i, member in enumerate(scored.group.members) if not member.left_out]
    order = sorted(kept, key=lambda i: -scored.advantages[i])
    return [one_line(scored.group.kept[0].prompt)] + [
        f"  reward {scored.rewards[i]:.3g}: {one_line(scored.texts[i])}" for i in (order[0], order[-1])
    ]


def _lengths(groups: Sequence[ScoredGroup], args: GRPOConfig) -> Iterator[str]:
    members = [member for scored in groups for member in scored.group.kept]
    prompts = [len(scored.group.kept[0].prompt_ids) for scored in groups if scored.group.kept]
    yield f"{len(prompts)} prompts: {_spread(prompts)}"
    yield f"{len(members)} completions: {_spread([member.written for member in members])}"
    yield f"{_truncated(groups):.0%} are cut off at max_completion_length={args.max_completion_length}."


def _rewards(groups: Sequence[ScoredGroup], names: Sequence[str]) -> Iterator[str]:
    for k, name in enumerate(names):
        by_group = _scores(groups, k)
        scores = [score for group in by_group for score in group]
        unscored = sum(len(scored.group.kept) for scored in groups) - len(scores)
        varying = sum(len(set(group)) > 1 for group in by_group)
        line = f"{name}: no score"
        if scores:
            line = f"{name}: {_spread(scores)}, deviation {pstdev(scores):.3g}, varies in {varying} groups"
        if unscored:
            line += f", None for {unscored} completions"
        yield line
    signal = with_signal(groups)
    yield f"{signal} of {len(groups)} groups ({signal / len(groups):.0%}) carry signal: their total rewards differ."


def _fast_paths(reasons: Mapping[str, str | None]) -> Iterator[str]:
    for name, reason in reasons.items():
        yield f"{name}: off ({reason})" if reason else f"{name}: on"


def _time(found: Rehearsal, schedule: Schedule, args: GRPOConfig) -> Iterator[str]:
    rounds = args.dynamic_sampling_max_rounds if args.dynamic_sampling else 1
    seconds = expected_seconds(found, schedule, rounds)
    steps = args.max_steps
    if steps <= 0:
        steps = math.ceil(args.num_train_epochs * schedule.steps_per_epoch)
    yield f"Expected time: {seconds:.3g} s a step, and {timedelta(seconds=round(seconds * steps))} for {steps:,} steps."
    yield "That leaves out the optimizer, evaluation and saving, and changes with the completions' length."
    if found.timed_groups < len(schedule.places(0, 0)):
        yield f"It is scaled up from {found.timed_groups} groups. A GPU does a whole rollout in less."


def _doubts(groups: Sequence[ScoredGroup], names: Sequence[str], args: GRPOConfig) -> Iterator[str]:
    if causes := [member.left_out for scored in groups for member in scored.group.members if member.left_out]:
        yield f"{len(causes)} completions are left out. {one_line(causes[0])}"
    for k, name in enumerate(names):
        if all(len(set(group)) <= 1 for group in _scores(groups, k)):
            yield f"{name} never differs within a group, so it teaches nothing yet."
    if _truncated(groups) > _MUCH_TRUNCATED:
        yield "Most completions are cut off. Raise --max_completion_length, unless the answers come early."
    if 0 < with_signal(groups) / len(groups) <= _LITTLE_SIGNAL and not args.dynamic_sampling:
        yield "Few groups carry signal. --dynamic_sampling would replace the others."


def _faults(found: Rehearsal, args: GRPOConfig) -> Iterator[str]:
    signal = sum(any(scored.advantages) for scored in found.groups)
    if not any(abs(advantage) > 1e-8 for scored in found.groups for advantage in scored.advantages):
        yield (
            f"In each of {len(found.groups)} groups all completions got the same reward. Check the reward against the "
            "completions above, then try an easier or harder task, partial credit, or a larger --num_generations."
        )
    elif not math.isfinite(found.gradient_norm):
        yield "The gradient is NaN or infinite. Use --dtype float32 or bfloat16, and --no_fp16."
    elif not found.gradient_norm and args.mask_truncated_completions:
        yield "--mask_truncated_completions leaves nothing to learn from. Raise --max_completion_length, or drop it."
    elif not found.gradient_norm:
        yield "The gradient is zero: the rewards differ, but not with what the model writes. Check the reward."
    elif signal < ENOUGH_SIGNAL:
        yield (
            f"Rewards differ in only {signal} of {len(found.groups)} groups, which may be luck, so nearly every step "
            "would teach nothing. Try an easier or harder task, partial credit, or a larger --num_generations."
        )
    if not args.learning_rate:
        yield "--learning_rate is 0. Raise it."


def _scores(groups: Sequence[ScoredGroup], k: int) -> list[list[float]]:
    return [[row[k] for row in scored.scores if not math.isnan(row[k])] for scored in groups]


def _truncated(groups: Sequence[ScoredGroup]) -> float:
    return fmean(not member.completion.finished for scored in groups for member in scored.group.kept)


def _spread(values: Sequence[float]) -> str:
    return f"mean {fmean(values):.4g}, from {min(values):.4g} to {max(values):.4g}"
