"""GLM-4: four norms a layer, RoPE on half of each head, and one projection for the MLP's gate and values."""

from grpokit_models.family import Family

GLM4 = Family("glm4", "GLM-4", tiny={"head_dim": 8})
