"""What tells a run's initial model from another, for a run that is resumed."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from grpokit.model.adapters import base_alone

_SAMPLED = 4096  # entries of each weight


@dataclass(frozen=True)
class Identity:
    name: str  # as the user gave it; empty for a model that was never stored
    checksums: list[int]  # of the weights without an adapter; two loads in any precision share one
    quantized: bool
    adapter: int | None  # the checksum of an adapter that was named as the model
    packed: int | None = None  # the checksum of quantized weights, which may differ by device

    def differs_from(self, saved: "Identity", trains_adapter: bool) -> bool:
        """A full checkpoint replaces all weights, so under one name they may differ. An adapter builds on them."""
        same_weights = bool(set(self.checksums) & set(saved.checksums))
        if trains_adapter and self.quantized == saved.quantized and not same_weights:
            return True
        same_model = same_weights and (self.adapter, self.packed) == (saved.adapter, saved.packed)
        return self.name != saved.name and not same_model

    def was_saved_by(self, checkpoint: Path) -> bool:
        """Whether the model is this checkpoint, another of its run, or that run's result."""
        folder, run = Path(self.name).resolve(), checkpoint.resolve().parent
        in_run = folder == run or (folder.parent == run and folder.name.startswith("checkpoint-"))
        return bool(self.name) and (in_run or folder == checkpoint.resolve())


def identify(model: Any, name: str, adapter_by_name: bool) -> Identity:
    with base_alone(model) as base:
        own = set(base.parameters())
    samples = [_sample(weight) for weight in own if weight.is_floating_point()]
    checksums = [_checksum(samples), _checksum([sample.half() for sample in samples])]
    adapter = [_sample(weight) for weight in model.parameters() if adapter_by_name and weight not in own]
    packed = [_sample(weight).float() for weight in own if not weight.is_floating_point()]
    return Identity(
        name=name,
        checksums=checksums,
        quantized=getattr(model, "is_quantized", False),
        adapter=_checksum(adapter) if adapter else None,
        packed=_checksum(packed) if packed else None,
    )


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.data.flatten()[:_SAMPLED].cpu()


def _checksum(samples: list[torch.Tensor]) -> int:
    return sum(zlib.crc32(sample.bfloat16().view(torch.int16).numpy().tobytes()) for sample in samples)
