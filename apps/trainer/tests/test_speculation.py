"""`draft_tokens`, and the metrics of the rollout engine."""

import pytest
import torch
from tiny import flat

from grpokit import GRPOConfig

# Greedy members of a group agree, so their drafts are right. The entropy bonus gives a gradient all the same.
GREEDY = {"top_k": 1, "max_completion_length": 24, "entropy_coef": 0.1, "max_steps": 2, "use_cpu": True}


def test_a_run_resumes_with_other_draft_tokens_and_trains_the_same(make_trainer, tmp_path, caplog):
    plain = make_trainer(draft_tokens=0, save_strategy="steps", save_steps=1, **GREEDY)
    plain.train()
    drafting = make_trainer(draft_tokens=3, output_dir=str(tmp_path / "again"), **GREEDY)
    drafting.train(tmp_path / "run" / "checkpoint-1")
    assert "draft_tokens" not in caplog.text
    assert torch.equal(flat(drafting.model), flat(plain.model))
    without, with_drafts = plain.state.log_history[1], drafting.state.log_history[1]
    assert (without["sampling/tokens_per_pass"], without["sampling/preemptions"]) == (1, 0)
    assert with_drafts["sampling/tokens_per_pass"] > 1


@pytest.mark.parametrize(("name", "value"), [("draft_tokens", 4), ("draft_tokens", True), ("tool_workers", -1)])
def test_a_bad_number_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}={value} is not valid"):
        GRPOConfig("unused", **{name: value})
