"""Grouped sampling from a transformers model's live weights, in CUDA graphs."""
