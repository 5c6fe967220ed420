"""A checkpoint's multi-token head makes the drafts, also of a model that was saved by a run."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import Recorder
from wrappers import publish


def with_whole_head(folder):
    path = Path(publish("qwen3_5", folder), "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    last = next(name for name in weights if name.endswith(".self_attn.q_proj.weight")).partition("self_attn")[0]
    head = {
        f"layers.0.{name.removeprefix(last)}": one.clone() for name, one in weights.items() if name.startswith(last)
    }
    width = len(head["layers.0.input_layernorm.weight"])
    head |= {f"{name}.weight": torch.zeros(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["fc.weight"] = torch.eye(width, 2 * width)
    save_file(weights | {f"mtp.{name}": tensor for name, tensor in head.items()}, path, metadata={"format": "pt"})
    return str(folder)


@pytest.mark.slow
def test_it_drafts_the_same_completions_and_survives_saving(make_trainer, tmp_path):
    folder, rows = with_whole_head(tmp_path / "given"), []
    for draft_tokens, reason in ((0, "draft_tokens is 0"), (2, None)):
        reward = Recorder()
        trainer = make_trainer(folder, reward, draft_tokens=draft_tokens, output_dir=str(tmp_path / str(draft_tokens)))
        assert trainer.fast_paths["Multi-token head"] == reason
        trainer.train()
        rows.append(reward.rows(0))
    assert rows[0] == rows[1]
    assert trainer.state.log_history[0]["sampling/tokens_per_pass"] > 1
    trainer.save_model(str(tmp_path / "saved"))
    assert make_trainer(str(tmp_path / "saved"), draft_tokens=2).fast_paths["Multi-token head"] is None


def test_a_head_of_another_layout_is_left_out_with_the_reason(make_trainer, tmp_path):
    trainer = make_trainer(publish("qwen3_5", tmp_path / "given"), draft_tokens=2)
    assert "does not have the known layout" in trainer.fast_paths["Multi-token head"]
