"""A fast GRPO trainer for Hugging Face language models, with TRL's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpokit.config import GRPOConfig
    from grpokit.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]

_HOMES = {"GRPOConfig": "grpokit.config", "GRPOTrainer": "grpokit.trainer"}


def __getattr__(name: str) -> Any:
    # torch and transformers take seconds to import, which the command line should not pay before it needs them.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'grpokit' has no attribute {name!r}")
