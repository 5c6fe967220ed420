"""Nested timing spans for torch code, with GPU time and no synchronisation."""

from .annotate import profiling_context, profiling_decorator
from .profiler import Profiler, current_profiler

__all__ = ["Profiler", "current_profiler", "profiling_context", "profiling_decorator"]
