"""OLMo 3: norms after attention and after the MLP, and a sliding window in most layers."""

from grpokit_models.family import TINY_MIXED_WINDOWS, Family
from grpokit_models.spec import GatedMLP

OLMO3 = Family("olmo3", "OLMo 3", mlp=GatedMLP, sliding_window=True, tiny=TINY_MIXED_WINDOWS)
