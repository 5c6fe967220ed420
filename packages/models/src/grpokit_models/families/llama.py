"""Llama 1 to 3, and the many models that use its class, such as SmolLM2."""

from grpokit_models.family import Family
from grpokit_models.spec import Block, GatedMLP

LLAMA = Family("llama", "Llama", mlp=GatedMLP, block=Block())
