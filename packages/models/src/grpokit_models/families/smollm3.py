"""SmolLM3. Some layers have no RoPE, so the block is not Llama's."""

from grpokit_models.family import TINY_MIXED_WINDOWS, Family
from grpokit_models.spec import GatedMLP

SMOLLM3 = Family(
    "smollm3",
    "SmolLM3",
    mlp=GatedMLP,
    sliding_window=True,
    tiny={**TINY_MIXED_WINDOWS, "use_sliding_window": True, "no_rope_layers": [1, 0]},
)
