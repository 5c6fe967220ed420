"""The prompts: which ones a step takes, and how rows become tokens."""
