"""Faster parts for a tower like Qwen's, which takes the patches of all images end to end.

transformers attends to each image or window in a call of its own, and waits for the GPU three times in every layer.
Shapes: P patches, W the tower's width, and H heads of D channels.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from grpokit_models.autocast import compute_dtype
from grpokit_models.patching import patch
from grpokit_models.stock import is_altered, is_stock_module
from grpokit_models.triton_trial import reason_against_triton

_WIDEST_HEAD = 128
_LONGEST = WeakIdKeyDictionary()  # of the images or windows, by the tensor of their starts


@contextmanager
def varlen_tower(model: Any) -> Iterator[None]:
    """A module that is altered keeps its own code. Under checkpointing, the block must hold the backward pass too."""
    tower = getattr(model.base_model, "visual", None)  # Those who train on text may have deleted it.
    modules = tower.modules() if tower is not None and _has_kernels(model.device) else ()
    with ExitStack() as stack:
        for module in modules:
            if type(module) is nn.LayerNorm and module.weight is not None and not is_altered(module):
                patch(stack, vars(module), "forward", partial(_norm, module))
            elif type(module) is nn.Conv3d and not is_altered(module):
                patch(stack, vars(module), "forward", partial(_patch_embedding, module))
            elif hasattr(module, "head_dim") and is_stock_module(module, "VisionAttention"):
                patch(stack, vars(module), "forward", partial(_attention, module))
        yield


def _has_kernels(device: torch.device) -> bool:
    if torch.version.hip is not None or reason_against_triton(device) is not None:
        return False
    return torch.backends.cuda.is_flash_attention_available()


def _suits_flash(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= _WIDEST_HEAD


def _norm(module: nn.LayerNorm, x: Tensor) -> Tensor:
    """It sums in fp32 anyway. Autocast would also write its input and output so, for the next matmul to round."""
    if not x.dtype == module.weight.dtype == compute_dtype(x.dtype, x.device):
        return nn.LayerNorm.forward(module, x)
    with torch.autocast(x.device.type, enabled=False):
        return nn.LayerNorm.forward(module, x)


def _patch_embedding(module: nn.Conv3d, patches: Tensor) -> Tensor:
    """A convolution that covers its whole input is a matmul, for which cuDNN would build a plan at each new size."""
    if patches.shape[1:] != module.weight.shape[1:] or any(module.padding):
        return nn.Conv3d.forward(module, patches)
    return nn.functional.linear(patches.flatten(1), module.weight.flatten(1), module.bias)[..., None, None, None]


def _attention(
    module: Any, hidden_states: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **others: Any
) -> Tensor:
    """[P, W] -> [P, W]"""
    dtype = compute_dtype(hidden_states.dtype, hidden_states.device)
    if not _suits_flash(dtype, module.head_dim) or module.attention_dropout:
        return type(module).forward(
            module, hidden_states, cu_seqlens, position_embeddings=position_embeddings, **others
        )
    from grpokit_models.images.rotation import rotate

    qkv = module.qkv(hidden_states).to(dtype)  # A 4-bit layer returns its input's type, whatever autocast says.
    query, key, value = rotate(qkv.unflatten(1, (3, module.num_heads, -1)), *position_embeddings).unbind(1)
    return module.proj(_attend(query, key, value, cu_seqlens, module.scaling).flatten(1))


def _attend(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float) -> Tensor:
    """All are [P, H, D]. `varlen_attn` would choose cuDNN in newer releases, which builds a plan for each new size."""
    if starts not in _LONGEST:
        # A bound of one query selects a decoding kernel, which lays its log-sum-exp out differently.
        _LONGEST[starts] = max(2, int(starts.diff().max()))
    geometry = starts.int(), starts.int(), _LONGEST[starts], _LONGEST[starts]
    flash = torch.ops.aten._flash_attention_forward.default
    return flash(query, key, value, *geometry, 0.0, False, False, scale=scale)[0]
