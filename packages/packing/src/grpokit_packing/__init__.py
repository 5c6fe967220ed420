"""Padding-free batches that compute each prompt once for all its completions."""

from grpokit_packing.experts import GroupedExperts
from grpokit_packing.interface import packed_attention
from grpokit_packing.layers import FusedLayers
from grpokit_packing.packs import Pack, pack
from grpokit_packing.support import unsupported_reason

__all__ = ["FusedLayers", "GroupedExperts", "Pack", "pack", "packed_attention", "unsupported_reason"]
