"""The terminal shows a few figures in columns, and the logs keep the rest."""

import re

import pytest
from tiny import Recorder


def right(completion_ids, log_metric):
    log_metric("mine", 2.5)
    return [ids[0] % 2 for ids in completion_ids]


def ends(line):
    return [match.end() for match in re.finditer(r"\S+( \S+)*", line)]


@pytest.mark.parametrize("bar", [False, True])
def test_a_step_is_one_short_row_under_its_headings(make_trainer, capsys, bar):
    trainer = make_trainer(reward=[Recorder(), right], max_steps=2, beta=0.1, disable_tqdm=not bar)
    trainer.train()
    heading, first, own, second, _, end = capsys.readouterr().out.splitlines()
    assert len(heading) <= 120
    assert ends(heading) == ends(first) == ends(second)
    row, log = dict(zip(re.split("  +", heading.strip()), second.split(), strict=True)), trainer.state.log_history[1]
    assert (row["step"], row["time left"]) == ("2/2", "0:00:00")
    assert float(row["reward"]) == pytest.approx(log["reward"], abs=5e-4)
    assert float(row["right"]) == pytest.approx(log["rewards/right/mean"], abs=5e-4)
    assert float(row["kl"]) == pytest.approx(log["kl"], rel=0.05)
    assert own.strip() == "mine=2.5"
    assert re.fullmatch(r"Trained 2 steps in 0:\d\d:\d\d\.", end)
    assert {"learning_rate", "num_tokens", "reward_std"} <= log.keys()


def test_an_evaluation_is_one_sentence(make_trainer, capsys):
    trainer = make_trainer(reward=right, eval_dataset={"sums": [{"prompt": "a"}]}, compute_metrics=lambda _: {"x": 1})
    metrics = trainer.evaluate()
    line, own = capsys.readouterr().out.splitlines()
    expected = (
        f"eval_sums at step 0: reward {metrics['eval_sums_reward']:.3f}, pass@1 {metrics['eval_sums_pass@1']:.1%} ("
    )
    assert line.startswith(expected)
    assert own.split() == ["mine=2.5", "x=1"]
