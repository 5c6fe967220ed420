"""Measure and print sampled accuracy on held-out problems."""

from grpokit.cli.setup import say
from grpokit.data.prompts import Rows
from grpokit.data.schedule import derive_seed
from grpokit.metrics.rollout import Averages
from grpokit.reporting.console import one_line
from grpokit.rewards import answer_reward
from grpokit.trainer import GRPOTrainer

_SAMPLES_PER_PROMPT = 2
_SHOWN = 4


def report_accuracy(trainer: GRPOTrainer, rows: Rows, when: str) -> float:
    """Sample as evaluation does, with the same seeds each time, and print the accuracy and a few completions."""
    say(f"\nSampling {len(rows)} held-out problems {when} training ...")
    pipeline = trainer._pipeline
    prompts = pipeline.reader.read(rows, [(i, derive_seed(trainer.args.seed, 0, i)) for i in range(len(rows))])
    with trainer._ranks.together(), trainer._journal.timings_apart(), trainer._span("evaluate"):
        groups = pipeline.rollout(prompts, _SAMPLES_PER_PROMPT, trainer.state, Averages(), pipeline.eval_source)
    marks = [answer_reward(g.texts, [g.group.prompt.columns["solution"]] * len(g.texts)) for g in groups]
    for scored, (mark, *_) in zip(groups[:_SHOWN], marks, strict=False):
        say(f"  {one_line(scored.group.prompt.content):18} {'right' if mark else 'wrong'}  {one_line(scored.texts[0])}")
    accuracy = sum(mark == 1 for group in marks for mark in group) / sum(map(len, marks))
    say(f"Held-out accuracy {when}: {accuracy:.1%}\n")
    return accuracy
