"""Padding-free batches that compute each prompt once for all its completions."""
