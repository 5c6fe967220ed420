"""The trainers and settings that `benchmarks.steps` compares."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks import unsloth_setup


@dataclass(frozen=True)
class Contender:
    library: str
    settings: dict[str, Any] = field(default_factory=dict)  # fields of GRPOConfig
    switches: tuple[str, ...] = ()  # fields of `Job` to turn on
    lora: bool = False  # rank 16, on every linear layer but the experts
    scale: int = 1  # multiplies the prompts in a step
    capped: bool = False  # at the peak memory of `trl`, plus the state of master weights
    baseline: str | None = None  # the contender to compare with, in place of the rivals
    environment: dict[str, str] = field(default_factory=dict)

    def trains_as(self, other: "Contender") -> bool:
        return (self.lora, "four_bit" in self.switches) == (other.lora, "four_bit" in other.switches)


NO_CHECKPOINTING = {"gradient_checkpointing": False}
# cuDNN's attention builds a plan for each new length, which is every token of a rollout.
NO_CUDNN = ("no_cudnn_attention",)
TUNED = (*NO_CUDNN, "grouped_decoding")
SLOW_REWARD = ("slow_reward",)
QLORA = ("four_bit",)
GRAPHS = (*NO_CUDNN, "force_graphs")
UNSLOTH_TUNED = {**unsloth_setup.SETTINGS, **NO_CHECKPOINTING, "per_device_train_batch_size": 32}
# Its compiled layers and its shared-prompt attention both go through torch.compile, which takes most of its start.
UNSLOTH_UNCOMPILED = {"UNSLOTH_BLOCK_COMPILE": "0", "UNSLOTH_GRPO_PREFIX_GROUPER": "0"}

CONTENDERS = {
    "grpokit": Contender("grpokit"),
    "trl": Contender("trl"),
    "trl-no-checkpointing": Contender("trl", NO_CHECKPOINTING),
    "trl-tuned": Contender("trl", NO_CHECKPOINTING, TUNED),
    "trl-liger": Contender("trl", NO_CHECKPOINTING, (*TUNED, "liger_layers")),
    "grpokit-capped": Contender("grpokit", capped=True),
    "grpokit-x10": Contender("grpokit", scale=10, capped=True, baseline="grpokit-capped"),
    "grpokit-lora": Contender("grpokit", lora=True),
    "trl-lora": Contender("trl", NO_CHECKPOINTING, TUNED, lora=True),
    "unsloth": Contender("unsloth", unsloth_setup.SETTINGS, lora=True),
    "unsloth-tuned": Contender("unsloth", UNSLOTH_TUNED, NO_CUDNN, lora=True),
    "unsloth-graphs": Contender("unsloth", UNSLOTH_TUNED, GRAPHS, lora=True),
    "unsloth-graphs-uncompiled": Contender("unsloth", UNSLOTH_TUNED, GRAPHS, lora=True, environment=UNSLOTH_UNCOMPILED),
    "grpokit-qlora": Contender("grpokit", {}, QLORA, lora=True),
    "grpokit-qlora-t4": Contender("grpokit", {}, (*QLORA, "as_a_t4"), lora=True, baseline="grpokit-qlora"),
    "trl-qlora": Contender("trl", {"per_device_train_batch_size": 8}, (*TUNED, *QLORA), lora=True),
    "unsloth-qlora": Contender("unsloth", unsloth_setup.SETTINGS, (*GRAPHS, *QLORA), lora=True),
    "grpokit-slow-reward": Contender("grpokit", {}, SLOW_REWARD, baseline="grpokit"),
    "grpokit-group-workers": Contender("grpokit", {"reward_workers": 16}, SLOW_REWARD, baseline="grpokit"),
    "grpokit-row-workers": Contender(
        "grpokit", {"reward_workers": 64, "reward_chunk_size": 1}, SLOW_REWARD, baseline="grpokit"
    ),
}
