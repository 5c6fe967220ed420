"""A checkpoint's multi-token head, which transformers does not load. It guesses the token after the next one.

It is one more decoder layer, and shares the model's embedding and output head. Shapes: T tokens, W the hidden size.
"""

import copy
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from grpokit_models.describe import describe
from grpokit_models.errors import UnsupportedError
from grpokit_models.registry import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

MULTI_TOKEN_PREFIX = "mtp."  # of its tensors' names in a checkpoint
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.down_proj\.weight")


class MultiTokenHead(nn.Module):
    """Built from a model's config and its checkpoint's tensors. Raises `UnsupportedError` if they do not fit."""

    def __init__(self, config: "PreTrainedConfig", tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        spec = describe(config)
        family = FAMILIES.get(spec.name)
        if not (family and family.multi_token_head and family.block):
            raise UnsupportedError(f"no multi-token head is known for {spec.name!r} models")
        own = {
            name.removeprefix(MULTI_TOKEN_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(MULTI_TOKEN_PREFIX)
        }
        try:
            gains = torch.cat([own.pop(f"pre_fc_norm_{part}.weight") for part in ("embedding", "hidden")])
            fusion = own.pop("fc.weight")
            gains = family.block.norm_offset + gains.to(fusion.device, torch.float32)
            self.fusion = nn.Parameter(fusion * gains)  # [W, 2W], with the weights of the norms ahead of it
            self.body = _one_layer(config.get_text_config(), _with_stacked_experts(own))
        except (KeyError, RuntimeError) as error:
            cause = " ".join(repr(error).split())
            raise UnsupportedError(f"its multi-token head does not have the known layout: {cause:.300}") from error
        self.requires_grad_(False).eval()

    def place(self, device: torch.device, dtype: torch.dtype) -> "MultiTokenHead":
        """Unlike `to`, this leaves the rotary frequencies their precision."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(device, dtype)
        return self.to(device)

    def join(self, following: Tensor, hidden: Tensor) -> Tensor:
        """The input of `body`, from tokens' last hidden states and the embeddings of the tokens that follow them."""
        both = torch.stack([following.to(self.fusion.dtype), hidden.to(self.fusion.dtype)], dim=1)
        return linear(rms_norm(both, both.shape[2:], eps=self.body.config.rms_norm_eps).flatten(1), self.fusion)


def _one_layer(text_config: "PreTrainedConfig", tensors: dict[str, Tensor]) -> Any:
    from transformers import AutoModel
    from transformers.initialization import no_init_weights

    config = copy.deepcopy(text_config)
    config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 1, "pad_token_id": None})
    with no_init_weights():
        body = AutoModel.from_config(config)
    unused = {"embed_tokens.weight": torch.zeros(1, config.hidden_size)}
    body.load_state_dict(tensors | unused, assign=True)
    return body


def _with_stacked_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some checkpoints store each expert by itself."""
    owners = [match[1] for match in map(_ONE_EXPERT.fullmatch, tensors) if match]
    for owner in set(owners):
        gate, up, down = (
            torch.stack([tensors.pop(f"{owner}.{number}.{part}_proj.weight") for number in range(owners.count(owner))])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{owner}.gate_up_proj": torch.cat([gate, up], dim=1), f"{owner}.down_proj": down}
    return tensors
