"""Attention in which the tokens of an image see each other, beside all that came before them.

Shapes: T tokens, B images, Q and K the most tokens that one has and sees, H query heads, G key heads of D channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from grpokit_models.spec import ImageParts


class ImageBlocks:
    def __init__(self, blocks: Sequence[tuple[Tensor, int]], parts: ImageParts, device: torch.device) -> None:
        """Each block is the tokens that an image sees, and how many of the last are its own."""
        self._everywhere = parts.blocks_everywhere
        keys = pad_sequence([seen for seen, _ in blocks], batch_first=True, padding_value=-1, padding_side="left")
        sizes = torch.tensor([size for _, size in blocks], device="cpu")
        self._size = int(sizes.max())
        is_own = torch.arange(self._size, 0, -1, device="cpu") <= sizes[:, None]
        self._targets = keys[:, -self._size :][is_own].to(device)
        self._sources = is_own.flatten().nonzero()[:, 0].to(device)
        self._keys, self._exists = keys.clamp(min=0).to(device), (keys >= 0).to(device)  # [B, K], padded on the left

    def mend(self, out: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Causal attention's `out` [T, H, D], with the images' tokens computed again. Keys are [T, G, D]."""
        if window is None and not self._everywhere:
            return out
        reach = self._keys.shape[1] if window is None else min(self._keys.shape[1], window - 1 + self._size)
        keys, columns = self._keys[:, -reach:], torch.arange(reach, device=out.device)
        distances = columns[-self._size :, None] - columns
        # Padding sees itself, so that no softmax is empty.
        visible = self._exists[:, None, None, -reach:] & (distances < (window or reach)) | (distances == 0)

        def gathered(heads: Tensor, tokens: Tensor) -> Tensor:
            by_head = heads.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
            return by_head.repeat_interleave(query.shape[1] // heads.shape[1], 1)

        inputs = gathered(query, keys[:, -self._size :]), gathered(key, keys), gathered(value, keys)
        mixed = scaled_dot_product_attention(*inputs, attn_mask=visible, scale=scale).transpose(1, 2).flatten(0, 1)
        return out.index_copy(0, self._targets, mixed.index_select(0, self._sources).to(out.dtype))
