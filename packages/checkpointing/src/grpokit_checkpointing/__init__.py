"""Activation checkpointing and mixed precision with correct gradients."""

from .audit import parameters_without_gradient
from .layers import checkpointable_layers
from .master_weights import keep_master_weights
from .precision import autocast
from .switch import disable_checkpointing, enable_checkpointing, suspend_checkpointing

__all__ = [
    "autocast",
    "checkpointable_layers",
    "disable_checkpointing",
    "enable_checkpointing",
    "keep_master_weights",
    "parameters_without_gradient",
    "suspend_checkpointing",
]
