"""A fast GRPO trainer for Hugging Face language models, with TRL's interface."""
