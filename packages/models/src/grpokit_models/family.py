"""What a family's file states: the facts about an architecture that its config does not hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from grpokit_models.spec import MLP, Block, ImageParts, OtherMLP, Recurrent

# For tiny configs: a window shorter than a test's prompts, in every layer or in one of two.
TINY_WINDOW = {"sliding_window": 4}
TINY_MIXED_WINDOWS = {**TINY_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}


class LogitEffect(Enum):
    """What a setting of the config does to the logits. One name means different things in different families."""

    MULTIPLY = auto()
    DIVIDE = auto()
    SOFTCAP = auto()
    BEFORE_THE_HEAD = auto()  # It is already in the hidden states that the head gets.


@dataclass(frozen=True)
class Family:
    """A decoder-only architecture, by its parts."""

    model_type: str
    title: str
    recurrent: type[Recurrent] | None = None  # What its layers without attention have.
    mlp: type[MLP] = OtherMLP
    block: Block | None = None
    # Whether `config.sliding_window` applies: to the layers that `layer_types` names, or to all if there is no list.
    sliding_window: bool = False
    attention_softcap: bool = False  # Whether `config.attn_logit_softcapping` applies.
    sinks: bool = False
    borrowed_keys: bool = False  # Whether `config.num_kv_shared_layers` applies.
    multi_token_head: bool = False  # Whether its checkpoints may hold a `MultiTokenHead`.
    logits: Mapping[str, LogitEffect] = field(default_factory=dict)
    tiny: Mapping[str, Any] = field(default_factory=dict)  # Settings that make a tiny model use every part.


@dataclass(frozen=True)
class Wrapper:
    """A multimodal architecture that hands text to its language model unchanged. It has a head of its own."""

    model_type: str
    title: str
    tiny_text: str  # The family inside a tiny model.
    tiny_vision: str
    images: ImageParts = field(default_factory=ImageParts)
    blocks_on_request: bool = False  # Whether images see themselves only with `use_bidirectional_attention`.
    text: Family | None = None  # Its language model's family, if that exists nowhere else.
    logits: Mapping[str, LogitEffect] = field(default_factory=dict)
    tiny: Mapping[str, Any] = field(default_factory=dict)  # Further settings of the wrapper's config.


@dataclass(frozen=True)
class HeadOnly:
    """Architectures of which only the head is known."""

    model_types: tuple[str, ...]
    logits: Mapping[str, LogitEffect]
