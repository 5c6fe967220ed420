"""A checkpoint that a release wrote must resume in every later one. The files in `stored` are never rewritten."""

import shutil
from pathlib import Path

import pytest
from tiny import flat
from transformers import AutoModelForCausalLM

STORED = Path(__file__).parent / "stored"
# Step 1 of 2 is saved inside a reused rollout, so the second step follows from the checkpoint alone.
FORMAT_1 = {
    "optim": "adamw_torch",
    "learning_rate": 1e-2,
    "max_steps": 2,
    "num_iterations": 2,
    "beta": 0.5,
    "sync_ref_model": True,
    "ref_model_sync_steps": 1,
    "use_adaptive_entropy": True,
    "entropy_target": 9.0,
    "entropy_coef_delta": 0.1,
    "use_cpu": True,
}


def test_format_1_resumes_to_the_weights_of_its_unbroken_run(make_trainer, tmp_path, caplog):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    trainer = make_trainer(str(folder / "start"), **FORMAT_1)
    trainer.train(resume_from_checkpoint="auto")
    saved, end = (flat(AutoModelForCausalLM.from_pretrained(folder / name)) for name in ("checkpoint-1", "end"))
    assert (flat(trainer.model) - end).norm() < 1e-4 * (end - saved).norm()
    assert trainer.state.log_history[1]["entropy_coef"] == pytest.approx(0.2)
    assert not [record for record in caplog.records if record.name == "grpokit"]
