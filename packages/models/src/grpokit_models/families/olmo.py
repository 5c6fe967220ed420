"""OLMo, OLMo 2 and their mixture of experts."""

from grpokit_models.family import Family
from grpokit_models.spec import Block, Experts, GatedMLP

OLMO = Family("olmo", "OLMo", mlp=GatedMLP)
OLMO2 = Family("olmo2", "OLMo 2", mlp=GatedMLP)
OLMOE = Family("olmoe", "OLMoE", mlp=Experts, block=Block(), tiny={"num_experts": 4, "num_experts_per_tok": 2})
