"""What `benchmarks.steps` asks of a contender's process, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.floor import Batch
from benchmarks.workloads import StepWorkload

LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Job:
    library: str  # grpokit, trl or unsloth
    workload: StepWorkload
    steps: int  # that are timed
    warm_ups: int = 1
    short_warm_up: bool = False  # whether the first step's completions stop early
    settings: dict[str, Any] = field(default_factory=dict)  # more fields of GRPOConfig
    lora: bool = False
    four_bit: bool = False
    as_a_t4: bool = False  # in fp16
    card_gib: float | None = None  # a hard cap on the GPU's memory, once the model is loaded
    slow_reward: bool = False
    liger_layers: bool = False
    no_cudnn_attention: bool = False
    grouped_decoding: bool = False  # TRL decodes a mixture's experts as grouped matmuls
    force_graphs: bool = False  # Unsloth's graphed decoding, also for a family that it does not list
    model_folder: Path | None = None  # for a library that loads only from disk; the first to need it fills it


@dataclass(frozen=True, kw_only=True)
class Timings:
    steps: list[float]  # seconds, of each timed step
    rollouts: list[float]
    batches: list[Batch]
    warm_up: float
    peak_gib: float | None
    parameters: int
    device: str
    logged: dict[str, float]
    notes: list[str]
