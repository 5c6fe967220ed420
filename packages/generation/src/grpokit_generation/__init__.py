"""Grouped sampling from a transformers model's live weights, in CUDA graphs."""

from grpokit_generation.completion import Completion, Routes
from grpokit_generation.config import SamplingConfig
from grpokit_generation.requests import RolloutStats
from grpokit_generation.sampler import Sampler

__all__ = ["Completion", "RolloutStats", "Routes", "Sampler", "SamplingConfig"]
