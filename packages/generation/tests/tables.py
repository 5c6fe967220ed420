"""Rows, layouts and caches for tests that call the engine's parts directly."""

from types import SimpleNamespace

import torch
from tiny_models import DEVICE

from grpokit_generation.cache import Cache
from grpokit_generation.completion import Transcript
from grpokit_generation.rows import Row
from grpokit_generation.steps import lay_out
from grpokit_models import Attention


def row(slot, prompt, tokens=(), *, group=0, key=0):
    """One that has been fed all but its newest token."""
    transcript = Transcript(prompt, key, 1, None)
    transcript.tokens += tokens
    return Row(slot, group, len(tokens), transcript)


def layout(widths, size):
    return torch.from_numpy(lay_out(enumerate(widths), size)).to(DEVICE)


def cache_for(kv_heads, dim, window, dtype, device):
    """Two layers with keys, and a third that borrows the second's."""
    mixers = [Attention(kv_heads, dim, window, None, keys_from=lender) for lender in (None, None, 1)]
    return Cache(
        SimpleNamespace(layers=[SimpleNamespace(mixer=mixer) for mixer in mixers]), dtype, torch.device(device)
    )
