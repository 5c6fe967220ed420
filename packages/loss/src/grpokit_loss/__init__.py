"""GRPO advantages, objectives and a fused language-model head."""
