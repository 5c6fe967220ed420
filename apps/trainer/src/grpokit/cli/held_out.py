"""Measure and print sampled accuracy on held-out problems."""

from contextlib import nullcontext
from dataclasses import replace

from grpokit.cli.printing import say
from grpokit.data.streams import GivenRows
from grpokit.distributed.ranks import ranks_of
from grpokit.metrics.averages import Averages
from grpokit.reporting.console import one_line
from grpokit.rewards import answer_reward
from grpokit.trainer import GRPOTrainer
from grpokit_profiling import profiling_context
from grpokit_rewards import Rewards

_SAMPLES_PER_PROMPT = 2
_SHOWN = 4


def report_accuracy(trainer: GRPOTrainer, rows: GivenRows, when: str) -> float:
    """Sample as evaluation does, with the same seeds each time, and print the accuracy and a few completions."""
    prompts = [prompt for batch in trainer.get_eval_dataloader(rows) for prompt in batch]
    say(f"\nSampling {len(prompts)} held-out problems {when} training ...")
    sampler = replace(trainer.algorithm.eval_sampler, group_size=_SAMPLES_PER_PROMPT)
    journal = trainer.observers.journal
    with ranks_of(trainer.args).together(), journal.timings_apart(), profiling_context(trainer, "evaluate"):
        groups = trainer.algorithm.sample_and_score(prompts, sampler, trainer.state, Averages())
    judge = replace(trainer.algorithm.scorer.judge, rewards=Rewards([answer_reward]), span=lambda name: nullcontext())
    judged = judge.judge([scored.group for scored in groups], trainer.state, Averages().add)
    marks = [[score for (score,) in group.scores] for group in judged]
    for scored, (mark, *_) in zip(groups[:_SHOWN], marks, strict=False):
        verdict = "right" if mark == 1 else "wrong"
        say(f"  {one_line(scored.group.prompt.content):18} {verdict}  {one_line(scored.texts[0])}")
    accuracy = sum(mark == 1 for group in marks for mark in group) / sum(map(len, marks))
    say(f"Held-out accuracy {when}: {accuracy:.1%}\n")
    return accuracy
