"""Fields of TRL's config that change nothing here. `field_classes.py` says why, and which values are refused."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments


@dataclass
class CarriedFields(TrainingArguments):
    disable_dropout: bool = False
    ds3_gather_for_generation: bool = True
    pad_to_multiple_of: str | int | None = "auto"
    log_multimodal: bool = True
    log_completions_hub_repo: str | None = None
    use_transformers_continuous_batching: bool = False
    use_transformers_paged: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
